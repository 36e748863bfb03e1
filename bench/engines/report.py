"""The results as JSON holds them. Rates are tokens a second of all streams."""

import statistics
from typing import TypedDict

from ..report import quickest

AFFINE, VLLM, GGUF, LLAMA_CPP = ("switchglu-affine", "vllm", "switchglu-gguf", "llama.cpp")
PEERS = {VLLM: AFFINE, LLAMA_CPP: GGUF}
"""Each peer is compared with the arm of switchglu that has its format, or the nearest one."""


class Arm(TypedDict):
    engine: str
    format: str


class Turn(TypedDict):
    """The runs of one arm on one workload, with one choice of settings."""

    round: int
    arm: str
    workload: str
    settings: str
    rates: list[float]


class Report(TypedDict):
    model: str
    machine: str
    prompt_tokens: int
    new_tokens: int
    workloads: list[str]
    versions: dict[str, str]
    arms: dict[str, Arm]
    turns: list[Turn]


def best(report: Report, arm: str, workload: str) -> tuple[str, list[float]]:
    """Returns the settings with the highest median, and their rates from all rounds."""
    rates: dict[str, list[float]] = {}
    for turn in report["turns"]:
        if (turn["arm"], turn["workload"]) == (arm, workload):
            rates.setdefault(turn["settings"], []).extend(turn["rates"])
    settings = quickest(rates)
    return settings, rates[settings]


def median(report: Report, arm: str, workload: str) -> float:
    return statistics.median(best(report, arm, workload)[1])


def speedups(report: Report, workload: str) -> dict[str, float]:
    """Returns switchglu's rate over each peer's, by the peer's name."""
    return {
        arm["engine"]: median(report, PEERS[name], workload) / median(report, name, workload)
        for name, arm in report["arms"].items()
        if name in PEERS and PEERS[name] in report["arms"]
    }
