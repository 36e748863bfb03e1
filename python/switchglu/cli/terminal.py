"""How things are shown. Names from checkpoints and users are never markup or control codes."""

import io
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rich import progress
from rich.console import Console


def printable(text: str) -> str:
    """Escapes line breaks, control codes and invisible characters."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def console(*, stderr: bool = False) -> Console:
    """Takes strings literally, and wraps lines only for a terminal."""
    stream = sys.stderr if stderr else sys.stdout
    if isinstance(stream, io.TextIOWrapper):
        stream.reconfigure(errors="backslashreplace")
    width = None if stream.isatty() else 1000
    return Console(file=stream, width=width, markup=False, emoji=False, highlight=False)


@contextmanager
def progress_bar(title: str, total: int) -> Iterator[Callable[[int], None]]:
    out = console(stderr=True)
    columns = progress.BarColumn(), progress.TaskProgressColumn(), progress.TimeRemainingColumn()
    is_hidden = not sys.stderr.isatty()
    with progress.Progress(title, *columns, console=out, transient=True, disable=is_hidden) as bar:
        if not is_hidden:
            out.show_cursor()  # A signal would leave it hidden.
        task = bar.add_task("", total=total)
        yield lambda count: bar.advance(task, count)


def print_json(report: dict[str, Any]) -> None:
    print(json.dumps(report, indent=2, allow_nan=False))


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def format_bytes(count: float) -> str:
    return _scaled(count, {"kB": 1e3, "MB": 1e6, "GB": 1e9})


def format_seconds(seconds: float) -> str:
    return _scaled(seconds, {"us": 1e-6, "ms": 1e-3, "s": 1})


def format_shape(layer: dict[str, Any]) -> str:
    """Of what `ExpertsSpec.describe` gives."""
    return (
        f"{plural(layer['num_experts'], 'expert')}, hidden {layer['hidden_size']}, "
        f"width {layer['intermediate_size']}, {layer['activation']}, "
        f"{format_bytes(layer['weight_bytes'])}"
    )


def format_projections(layer: dict[str, Any]) -> dict[str, str]:
    """Such as {"gate, up": "mxfp4", "down": "mxfp8, learned bias"}."""
    sharing: dict[str, list[str]] = {}
    for name in filter(layer.__contains__, ("gate", "up", "down")):
        text = layer[name]["format"] + (", learned bias" if layer[name]["bias"] else "")
        sharing.setdefault(text, []).append(name)
    return {", ".join(names): text for text, names in sharing.items()}


def _scaled(value: float, units: dict[str, float]) -> str:
    """Three digits in the first of the ascending `units` that keeps the number below 1000."""
    fitting = (unit for unit, size in units.items() if value < 999.5 * size)
    unit = next(fitting, next(reversed(units)))
    number = value / units[unit]
    return f"{number:.{2 if number < 9.995 else 1 if number < 99.95 else 0}f} {unit}"
