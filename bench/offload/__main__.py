"""`python -m bench.offload`: experts in host memory, beside llama.cpp with as many on the GPU."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from switchglu import _core
from switchglu._model import Sampling
from switchglu.cli import options
from switchglu.cli.bench_model import Source

from ..llama_cpp.model import LAYERS, write_model
from ..llama_cpp.programs import BENCH, LlamaCpp
from ..report import print_header, print_row
from ..workloads import JOBS, PROMPT, Job

RUNS = 3
NEW_TOKENS = 64
UNIFORM = Sampling(1 + NEW_TOKENS, temperature=100, ignore_eos=True)
"""Random tokens route at random in a seeded model, and llama.cpp's benchmark feeds such tokens."""
REPEATING = Sampling(1 + 4 * NEW_TOKENS, temperature=0, ignore_eos=True, logit_bias={1: 100})
"""One token again and again, in the prompt too, keeps to the same few experts."""


class Engine:
    """It caches `percent` of the experts, or with None has them all on the device."""

    def __init__(self, path: Path, job: Job, percent: int | None) -> None:
        with options.variable("SWITCHGLU_EXPERT_CACHE", "" if percent is None else str(percent)):
            self._model = Source(str(path), job.device).load()
        self.host_bytes = self._model.host_bytes
        self._job, self._random = job, np.random.default_rng(0)
        self._batcher = _core.Batcher(self._model, job.prefill + 64, 1)

    def _read(self, length: int, sampling: Sampling) -> float:
        """Returns the rate at which it reads a prompt."""
        tokens = list(sampling.logit_bias) or self._model.vocab_size
        self._batcher.submit(sampling.request(self._random.choice(tokens, length).tolist()))
        began = time.perf_counter()
        while not self._batcher.step():
            pass
        return length / (time.perf_counter() - began)

    def _decode(self, sampling: Sampling) -> tuple[float, NDArray[np.int64]]:
        self._read(PROMPT, sampling)
        began, before = time.perf_counter(), self._pairs()
        while self._batcher.running:
            self._batcher.step()
        return (sampling.max_tokens - 1) / (time.perf_counter() - began), self._pairs() - before

    def decode(self, sampling: Sampling) -> tuple[list[float], str]:
        """Returns each run's rate, and the runs' hit rate in words. A first run warms up."""
        rates, each = zip(*[self._decode(sampling) for _ in range(1 + RUNS)][1:], strict=True)
        pairs = np.sum(each, axis=0)
        return list(rates), f"{pairs[0] / max(pairs.sum(), 1):.1%} hits"

    def prefill(self) -> list[float]:
        return [self._read(self._job.prefill, Sampling(1)) for _ in range(1 + RUNS)][1:]

    def _pairs(self) -> NDArray[np.int64]:
        cache = self._batcher.expert_cache()
        return np.array([cache.hits, cache.fetched, cache.on_cpu] if cache else [0])


def compare(programs: LlamaCpp, ours: Engine, percent: int, layers: int, job: Job) -> None:
    """llama.cpp may spend the memory on its own cache of experts, or on whole layers of them."""
    placements = {f"-ncmoe {layers - round(layers * percent / 100)}"}
    if percent > 0 and job.device != "cpu":
        placements.add(f"-ncmoe {layers} --moe-cache-mib {ours.host_bytes * percent // 100 >> 20}")
    common = f"-fa on -lm none -b {job.prefill} -ub {job.prefill}"
    theirs = [programs.time_alone(f"{common} {each}", PROMPT, NEW_TOKENS) for each in placements]
    decoding, prefill = (max(runs, key=statistics.median) for runs in zip(*theirs, strict=True))
    rates, hits = ours.decode(UNIFORM)
    print_row(f"Decoding, {percent}% cached, {hits}", decoding, rates, ",.1f")
    print_row(f"Prefill of {job.prefill:,}, {percent}% cached", prefill, ours.prefill(), ",.1f")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "llama_cpp", type=Path, help="the folder of llama.cpp's llama-batched-bench"
    )
    parser.add_argument("--cached", type=int, nargs="+", default=[0, 37], help="in percent")
    parser.add_argument("--layers", type=int, default=LAYERS, help="of the seeded model")
    parser.add_argument("--device", choices=JOBS, help="the CPU only rehearses")
    arguments = parser.parse_args()
    job = JOBS[options.choose_device(arguments.device).partition(":")[0]]

    with tempfile.TemporaryDirectory() as folder:
        write_model(path := Path(folder) / "qwen3-30b-a3b.gguf", arguments.layers, None)
        programs = LlamaCpp(arguments.llama_cpp / BENCH, path, job, RUNS)
        print(f"The CPU's threads read {_core.read_rate('cpu') / 1e9:.0f} GB/s.")
        resident = Engine(path, job, None).decode(REPEATING)[0]
        rates, hits = Engine(path, job, 95).decode(REPEATING)
        print_header("Tokens a second", "A model that fits")
        print_row(f"Decoding, 95% cached, {hits}", resident, rates, ",.1f")

        print_header(f"Tokens a second on {_core.machine_name(job.device)}", "llama.cpp")
        for percent in arguments.cached:
            compare(programs, Engine(path, job, percent), percent, arguments.layers, job)


if __name__ == "__main__":
    main()
