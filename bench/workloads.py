"""The work that a whole model is timed on, in every engine."""

from dataclasses import dataclass

from switchglu import _core
from switchglu.cli.bench_model import Settings, Workload

PROMPT = 128
"""Decoding follows a prompt of so many tokens."""
PREFILL_ONLY = 0
"""A workload is a number of decoding streams, or this for the prefill of one long prompt."""


@dataclass(frozen=True)
class Job:
    device: str
    prefill: int
    new_tokens: int
    act_bits: int | None

    @property
    def workloads(self) -> dict[str, int]:
        return {"1 stream": 1, "32 streams": 32, f"Prefill at {self.prefill:,}": PREFILL_ONLY}


JOBS = {"cpu": Job("cpu", 512, 32, 8), "cuda": Job("cuda", 4096, 256, None)}


def time_switchglu(model: _core.Model, job: Job, streams: int, runs: int) -> list[float]:
    """Returns the tokens a second of each run, after one that warms up."""
    prompt, tokens = (job.prefill, 1) if streams == PREFILL_ONLY else (PROMPT, 1 + job.new_tokens)
    settings = Settings(max_tokens=tokens, ignore_eos=True)
    workload = Workload(model, settings, max(streams, 1), prompt)
    batcher = workload.batcher("fused")
    rates = [workload.run(batcher, tokens) for _ in range(1 + runs)][1:]
    return [prefill if decode is None else decode for prefill, decode in rates]
