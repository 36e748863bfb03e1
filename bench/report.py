"""The tables that the benchmarks print, and the reports that they save."""

import json
import statistics
from collections.abc import Mapping
from pathlib import Path


def save(report: Mapping[str, object], path: Path) -> None:
    """Leaves a whole file even if the process is killed."""
    temporary = path.with_suffix(".tmp")
    temporary.write_text(json.dumps(report, indent=1, allow_nan=False) + "\n")
    temporary.replace(path)


def quickest(runs: Mapping[str, list[float]]) -> str:
    """Returns the settings whose rates have the highest median."""
    return max(runs, key=lambda settings: statistics.median(runs[settings]))


def format_spread(values: list[float], form: str) -> str:
    """Returns the median, and the range if there are several values."""
    spread = f" ({min(values):{form}} to {max(values):{form}})" if len(values) > 1 else ""
    return f"{statistics.median(values):{form}}{spread}"


def print_header(title: str, theirs: str) -> None:
    print(f"\n| {title} | {theirs} | switchglu | Ratio |\n| --- | ---: | ---: | ---: |")


def print_row(title: str, stock: list[float], ours: list[float], form: str) -> None:
    cells = [format_spread(each, form) for each in (stock, ours)]
    ratio = statistics.median(ours) / statistics.median(stock)
    print(f"| {title} | {cells[0]} | {cells[1]} | {ratio:.3f} |", flush=True)
