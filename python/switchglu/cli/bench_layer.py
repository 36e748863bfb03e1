"""`switchglu bench` for one layer. The measuring itself is C++."""

import functools
import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.table import Table

from .. import _core
from . import options, terminal
from .shapes import find_shape


@dataclass(frozen=True)
class Subject:
    name: str
    spec: _core.ExpertsSpec
    top_k: int
    load: Callable[[_core.BenchSettings], _core.Benchmark]


def bench_layer(
    subject: Subject,
    tokens: str,
    device: str,
    dtype: options.DType,
    skewed: bool,
    batch_invariant: bool,
    act_bits: int | None,
    as_json: bool,
) -> None:
    counts = options.parse_counts("--tokens", tokens, _core.MAX_BENCH_TOKENS)
    # A missing device or a wrong variable is refused now, before gigabytes of weights are made.
    subject.spec.plan(1, subject.top_k, dtype.value, device)

    with terminal.console(stderr=True).status("Loading") as status:
        settings = _core.BenchSettings(
            device, dtype.value, subject.top_k, skewed, batch_invariant, act_bits
        )
        benchmark = subject.load(settings)
        results = []
        for count in counts:
            status.update(f"Timing {terminal.plural(count, 'token')}")
            results += [_with_ratios(count, row) for row in benchmark.measure(count)]

    report = {
        "name": subject.name,
        "layer": subject.spec.describe(),
        "top_k": subject.top_k,
        "routing": "skewed" if skewed else "uniform",
        "batch_invariant": batch_invariant,
        "act_bits": act_bits,
        "dtype": dtype.value,
        "device": device,
        "machine": _core.machine_name(device),
        "results": results,
    }
    if as_json:
        terminal.print_json(report)
    else:
        _show(report)


def of_shape(
    name: str,
    top_k: int | None,
    dtype: options.DType,
    mode: str | None,
    bits: int | None,
    group_size: int | None,
    width: int | None,
) -> Subject:
    shape = find_shape(name)
    spec = _core.make_spec(
        experts=shape.experts,
        hidden_size=shape.hidden_size,
        intermediate_size=width or shape.intermediate_size,
        bias=shape.bias,
        activation=shape.activation,
        mode=mode or shape.mode,
        bits=bits or 0,
        group_size=group_size or 0,
        dtype=dtype.value,
    )
    load = functools.partial(_core.Benchmark.of_seed, spec)
    return Subject(name, spec, top_k or shape.top_k, load)


def of_model(model: Path, prefix: str | None, top_k: int | None) -> Subject:
    path = os.fsencode(model)
    checkpoint = _core.Checkpoint(path)
    if prefix is None:
        prefix = checkpoint.layers()[0]
    spec = checkpoint.spec(prefix)
    load = functools.partial(_core.Benchmark.of_checkpoint, path, prefix)
    return Subject(prefix, spec, options.choose_top_k(top_k, checkpoint, spec), load)


def _with_ratios(tokens: int, row: dict[str, Any]) -> dict[str, Any]:
    return {
        "tokens": tokens,
        **row,
        "error": row["error"] if math.isfinite(row["error"]) else None,  # JSON has no NaN.
        "gb_per_second": row["weight_bytes"] / row["seconds"] / 1e9,
        "share_of_floor": row["floor_seconds"] / row["seconds"],
    }


def _show(report: dict[str, Any]) -> None:
    out = terminal.console()
    layer = report["layer"]
    out.print(f"{terminal.printable(report['name'])}: {terminal.format_shape(layer)}", style="bold")
    for names, text in terminal.format_projections(layer).items():
        out.print(f"{names}: {text}")
    out.print(
        f"{report['dtype']}, top-{report['top_k']}, {report['routing']} routing, "
        f"{'batch-invariant, ' if report['batch_invariant'] else ''}on {report['machine']}\n"
    )

    table = Table(box=None, pad_edge=False)
    for heading in ("tokens", "path", "kernel", "time", "GB/s", "floor", "share", "error"):
        is_name = heading in ("path", "kernel")
        table.add_column(heading, justify="left" if is_name else "right", overflow="fold")
    for row in report["results"]:
        table.add_row(
            str(row["tokens"]),
            row["path"],
            row["kernel"],
            terminal.format_seconds(row["seconds"]),
            f"{row['gb_per_second']:.1f}",
            terminal.format_seconds(row["floor_seconds"]),
            f"{row['share_of_floor']:.0%}",
            "not finite" if row["error"] is None else f"{row['error']:.1e}",
        )
    out.print(table)

    has_rate = all(row["compute_seconds"] is not None for row in report["results"])
    arithmetic = ", or to do the arithmetic if longer" if has_rate else " (no cuBLAS was found)"
    out.print(
        f"\nfloor: the time to read the experts in use{arithmetic}\n"
        "share: floor / time; error: relative L2 against float64",
        style="dim",
    )
