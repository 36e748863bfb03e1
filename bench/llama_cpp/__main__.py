"""`python -m bench.llama_cpp`: llama.cpp's `llama-bench` and switchglu take turns on one file."""

import argparse
import tempfile
from pathlib import Path

from switchglu import _core
from switchglu.cli.bench_model import Source
from switchglu.cli.options import choose_device

from ..report import print_header, print_row, quickest
from ..workloads import JOBS, PREFILL_ONLY, Job, time_switchglu
from .blocks import HALVES
from .model import LAYERS, write_model
from .programs import LlamaCpp, Runs

RUNS = 3

Rates = dict[int, list[float]]
"""Each workload's tokens a second, for each run."""


def add_llama_cpp(programs: LlamaCpp, rates: Rates) -> None:
    """Adds the runs of its quickest settings."""
    for streams, own in rates.items():
        runs: Runs = {}
        for settings in programs.candidates(streams):
            runs |= programs.time(streams, settings)
        own += runs[quickest(runs)]


def add_switchglu(path: Path, job: Job, rates: Rates) -> None:
    model = Source(str(path), job.device, act_bits=job.act_bits).load()
    for streams, own in rates.items():
        own += time_switchglu(model, job, streams, RUNS)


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

    titles = {1: "Decoding", PREFILL_ONLY: f"Prefill of {job.prefill:,}"}
    theirs: Rates = {streams: [] for streams in titles}
    ours: Rates = {streams: [] for streams in titles}
    with tempfile.TemporaryDirectory() as folder:
        path = arguments.model or Path(folder) / "qwen3-30b-a3b.gguf"
        if arguments.model is None:
            write_model(path, arguments.layers, arguments.experts)
        # Each engine loads anew for its turn, so memory need hold only one.
        for _ in range(arguments.rounds):
            add_llama_cpp(LlamaCpp(arguments.llama_bench, path, job, RUNS), theirs)
            add_switchglu(path, job, ours)
    print_header(f"Tokens a second on {_core.machine_name(job.device)}", "llama.cpp")
    for streams, title in titles.items():
        print_row(title, theirs[streams], ours[streams], ",.1f")


if __name__ == "__main__":
    main()
