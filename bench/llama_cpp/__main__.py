"""`python -m bench.llama_cpp`: llama.cpp's `llama-bench` and switchglu take turns on one file."""

import argparse
import json
import subprocess
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from switchglu import _core
from switchglu.cli.bench_model import Settings, Source, Workload
from switchglu.cli.options import choose_device

from ..report import print_header, print_row
from .blocks import HALVES
from .model import LAYERS, write_model

CONTEXT = 128
"""Decoding follows a prompt of so many tokens."""
RUNS = 3


@dataclass(frozen=True)
class Job:
    device: str
    prompt: int
    new_tokens: int
    act_bits: int | None
    micro_batches: str
    """llama.cpp tries each, with and without flash attention."""


JOBS = {"cpu": Job("cpu", 512, 32, 8, "512"), "cuda": Job("cuda", 4096, 256, None, "512,2048,4096")}


@dataclass
class Rates:
    """Tokens a second, for each run."""

    decode: list[float] = field(default_factory=list)
    prefill: list[float] = field(default_factory=list)


def time_llama_cpp(program: Path, path: Path, job: Job, rates: Rates) -> None:
    """Adds the runs of its quickest settings."""
    common = [program, "-m", path, "-o", "json", "-r", RUNS, "-t", _core.cpu_threads()]
    common += ["-ngl", 0 if job.device == "cpu" else 999]

    def best(*options: object) -> list[float]:
        rows = []
        for flash in ("on", "off"):
            rows += json.loads(
                subprocess.check_output([*map(str, [*common, "-fa", flash, *options])])
            )
        return list(max(rows, key=lambda row: row["avg_ts"])["samples_ts"])

    rates.decode += best("-p", 0, "-n", job.new_tokens, "-d", CONTEXT)
    rates.prefill += best("-p", job.prompt, "-n", 0, "-b", job.prompt, "-ub", job.micro_batches)


def time_switchglu(path: Path, job: Job, rates: Rates) -> None:
    model = Source(str(path), job.device, act_bits=job.act_bits).load()

    def runs(prompt: int, new_tokens: int) -> list[tuple[float, float | None]]:
        workload = Workload(model, Settings(max_tokens=1 + new_tokens, ignore_eos=True), 1, prompt)
        batcher = workload.batcher("fused")
        return [workload.run(batcher, 1 + new_tokens) for _ in range(1 + RUNS)][1:]

    rates.decode += [rate for _, rate in runs(CONTEXT, job.new_tokens) if rate is not None]
    rates.prefill += [rate for rate, _ in runs(job.prompt, 0)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "llama_bench", type=Path, help="llama.cpp's program, built for this machine"
    )
    parser.add_argument("--model", type=Path, help="a GGUF file, in the place of the seeded one")
    parser.add_argument("--layers", type=int, default=LAYERS, help="of the seeded model")
    parser.add_argument("--experts", choices=[*HALVES, "MXFP4"], help="their type in that model")
    parser.add_argument("--device", choices=JOBS)
    parser.add_argument("--rounds", type=int, default=2, help="turns for each engine")
    arguments = parser.parse_args()
    if min(arguments.rounds, arguments.layers) < 1:
        parser.error("--rounds and --layers must be at least 1")
    job = JOBS[choose_device(arguments.device).partition(":")[0]]

    theirs, ours = Rates(), Rates()
    with tempfile.TemporaryDirectory() as folder:
        path = arguments.model or Path(folder) / "qwen3-30b-a3b.gguf"
        if arguments.model is None:
            write_model(path, arguments.layers, arguments.experts)
        # Each engine loads anew for its turn, so memory need hold only one.
        for _ in range(arguments.rounds):
            time_llama_cpp(arguments.llama_bench, path, job, theirs)
            time_switchglu(path, job, ours)
    print_header(f"Tokens a second on {_core.machine_name(job.device)}", "llama.cpp")
    print_row("Decoding", theirs.decode, ours.decode, ",.1f")
    print_row(f"Prefill of {job.prompt:,}", theirs.prefill, ours.prefill, ",.1f")


if __name__ == "__main__":
    main()
