"""The results as JSON holds them. Times are in seconds for one call."""

import json
from pathlib import Path
from typing import Any, Literal, TypedDict

FUSED, FUSED_AGAIN, UNFUSED = OURS = ("fused", "fused_again", "unfused")


class ArmInfo(TypedDict):
    label: str
    format: str | None
    packages: dict[str, str]
    features: str | None
    skipped: str | None
    """Why the arm did not run at all."""


class Result(TypedDict):
    """One configuration of an arm at one token count. Only a right one has a time."""

    arm: str
    variant: str
    status: Literal["ok", "wrong", "failed"]
    seconds: float | None
    spread: float | None
    error: float | None
    reason: str | None


class Floor(TypedDict):
    seconds: float
    read_seconds: float
    compute_seconds: float | None


class Row(TypedDict):
    tokens: int
    calls: int
    floor: Floor
    results: list[Result]


class Report(TypedDict):
    name: str
    shape: dict[str, Any]
    weights: str
    routing: Literal["uniform", "skewed"]
    dtype: str
    machine: str
    versions: dict[str, str]
    flop_rate: float | None
    arms: dict[str, ArmInfo]
    rows: list[Row]


def load(path: Path) -> Report:
    report: Report = json.loads(path.read_text())
    return report


def peers_run(report: Report) -> list[str]:
    return [name for name, arm in report["arms"].items() if name not in OURS and not arm["skipped"]]


def best_result(row: Row, arm: str) -> Result | None:
    """The arm's quickest right variant, or else any that it tried."""
    results = (result for result in row["results"] if result["arm"] == arm)
    return min(results, key=lambda result: result["seconds"] or float("inf"), default=None)


def seconds_of(row: Row, arm: str) -> float | None:
    result = best_result(row, arm)
    return result["seconds"] if result else None


def speedup(row: Row) -> float | None:
    """The best peer's time over that of the fused path."""
    ours = seconds_of(row, FUSED)
    peers = [r["seconds"] for r in row["results"] if r["arm"] not in OURS and r["seconds"]]
    return min(peers) / ours if ours and peers else None


def describe(report: Report) -> str:
    layer = f"{report['name']}, {report['weights']}, {report['dtype']}"
    return f"{layer}, {report['routing']} routing, {report['machine']}"


def microseconds(seconds: float) -> str:
    """Three significant digits, or all of the whole part."""
    value = seconds * 1e6
    return f"{value:,.{2 if value < 9.995 else 1 if value < 99.95 else 0}f}"
