"""`python -m bench.engines`: switchglu, llama.cpp and vLLM take turns on a seeded Qwen3-30B-A3B."""

import argparse
import importlib.util
import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path

from switchglu import _core
from switchglu.cli.bench_model import Source
from switchglu.cli.options import choose_device

from ..llama_cpp.model import LAYERS, write_model
from ..llama_cpp.programs import BATCHED_BENCH, BENCH
from ..peers import log
from ..report import save
from ..workloads import JOBS, PROMPT, Job
from .arms import GGUF_FORMAT, LlamaCppTimer, SwitchgluTimer, Timer, VllmTimer
from .render import render
from .report import AFFINE, GGUF, LLAMA_CPP, PEERS, VLLM, Report, Turn

MODEL = "qwen3-30b-a3b"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.engines", description=__doc__)
    add = parser.add_argument
    add("--llama-cpp", type=Path, metavar="FOLDER", help=f"with {BENCH} and {BATCHED_BENCH}")
    add("--without", nargs="+", action="extend", choices=PEERS, default=[], help="leave peers out")
    add("--layers", type=int, default=LAYERS, help="fewer make a rehearsal")
    add("--device", choices=JOBS, help="the GPU if there is one")
    add("--rounds", type=int, default=2, help="turns for each engine")
    add("--out", type=Path, default=Path("build/engines"), help="for the JSON and the chart")
    arguments = parser.parse_args()
    if min(arguments.rounds, arguments.layers) < 1:
        parser.error("--rounds and --layers must be at least 1")
    arguments.device = choose_device(arguments.device).partition(":")[0]
    if LLAMA_CPP not in arguments.without:
        if arguments.llama_cpp is None:
            parser.error(f"expected --llama-cpp FOLDER or --without {LLAMA_CPP}")
        for name in (BENCH, BATCHED_BENCH):
            if not shutil.which(arguments.llama_cpp.absolute() / name):
                parser.error(f"{arguments.llama_cpp} has no program {name}")
    if VLLM not in arguments.without and (
        arguments.device != "cuda" or not importlib.util.find_spec("vllm")
    ):
        parser.error(f"vLLM must be installed and have a GPU: otherwise pass --without {VLLM}")
    return arguments


def start(arguments: argparse.Namespace, job: Job, stack: ExitStack) -> dict[str, Timer]:
    """Writes the GGUF file while vLLM starts, and returns once both are done."""
    vllm = None if VLLM in arguments.without else VllmTimer(arguments.layers, stack)
    path = Path(stack.enter_context(tempfile.TemporaryDirectory())) / f"{MODEL}.gguf"
    log.progress("Writing the GGUF file")
    write_model(path, arguments.layers)

    seeded = Source(MODEL, job.device, act_bits=job.act_bits, layers=arguments.layers)
    timers: dict[str, Timer] = {AFFINE: SwitchgluTimer(seeded, "affine 4-bit in groups of 64", job)}
    if vllm:
        log.progress("Waiting for vLLM")
        vllm.wait()
        timers[VLLM] = vllm
    from_file = Source(str(path), job.device, act_bits=job.act_bits)
    timers[GGUF] = SwitchgluTimer(from_file, GGUF_FORMAT, job)
    if LLAMA_CPP not in arguments.without:
        timers[LLAMA_CPP] = LlamaCppTimer(arguments.llama_cpp.absolute() / BENCH, path, job)
    return timers


def main() -> None:
    arguments = parse_arguments()
    job = JOBS[arguments.device]
    cut = "" if arguments.layers == LAYERS else f" ({arguments.layers} of {LAYERS} layers)"
    report = Report(
        model=f"Qwen3-30B-A3B{cut}, seeded 4-bit weights",
        machine=_core.machine_name(job.device),
        prompt_tokens=PROMPT,
        new_tokens=job.new_tokens,
        workloads=list(job.workloads),
        versions={},
        arms={},
        turns=[],
    )
    arguments.out.mkdir(parents=True, exist_ok=True)
    path = arguments.out / f"{MODEL}.json"
    with ExitStack() as stack:
        timers = start(arguments, job, stack)
        for number in range(1, arguments.rounds + 1):
            for name, timer in timers.items():
                log.progress(f"Round {number}: {name}")
                report["turns"] += [
                    Turn(round=number, arm=name, workload=workload, settings=settings, rates=rates)
                    for workload, runs in timer.turn()
                    for settings, rates in runs.items()
                ]
                report["arms"][name] = timer.arm
                report["versions"] |= timer.versions
                save(report, path)  # A run that is cut short keeps its finished turns.
    render(path)
    log.progress(f"Wrote {path} and {path.with_suffix('.svg')}")


if __name__ == "__main__":
    main()
