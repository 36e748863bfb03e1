"""A report as Markdown."""

from collections.abc import Iterable

from .report import (
    FUSED,
    FUSED_AGAIN,
    UNFUSED,
    Report,
    Row,
    best_result,
    describe,
    microseconds,
    peers_run,
    seconds_of,
    speedup,
)

_ABSENT = "n/a"


def markdown(report: Report) -> str:
    rows, arms = report["rows"], report["arms"]
    shown = [FUSED, UNFUSED, *peers_run(report)]
    lines = [
        f"{describe(report)}. Microseconds for one layer with cold weights.",
        "",
        _line("Tokens", (f"{row['tokens']:,}" for row in rows)),
        _line("---", ("---:" for _ in rows)),
        _line("Floor", (microseconds(row["floor"]["seconds"]) for row in rows)),
        *(_line(arms[arm]["label"], (_time(row, arm, shown) for row in rows)) for arm in shown),
        _line("Best peer over fused", (_ratio(speedup(row)) for row in rows)),
        _line("Fused over floor", (_over_floor(row) for row in rows)),
        _line("Noise: fused, timed again", (_noise(row) for row in rows)),
        "",
        _line("Arm", ["Weights", "Packages", "Largest error"]),
        _line("---", ["---", "---", "---:"]),
    ]
    for name in shown:
        arm = arms[name]
        packages = ", ".join(f"{package} {number}" for package, number in arm["packages"].items())
        lines.append(_line(arm["label"], [arm["format"] or _ABSENT, packages, _error(rows, name)]))

    built_for = {arm.get("features") for arm in arms.values()} - {None}
    notes = [f"- ggml was built for {features}." for features in built_for]
    notes += _ceilings(report)
    notes += [
        f"- {arm['label']} was skipped: {arm['skipped']}" for arm in arms.values() if arm["skipped"]
    ]
    notes += [
        f"- {arms[result['arm']]['label']} ({result['variant']}), tokens {row['tokens']:,}, "
        f"{result['status']}: {result['reason']}"
        for row in rows
        for result in row["results"]
        if result["status"] != "ok"
    ]
    return "\n".join([*lines, "", *notes]).rstrip() + "\n"


def _ceilings(report: Report) -> list[str]:
    """Both floors, of which the table has the longer."""
    floors = [row["floor"] for row in report["rows"]]
    reads = ", ".join(microseconds(floor["read_seconds"]) for floor in floors)
    notes = [f"- Only reading the experts takes {reads}."]
    if rate := report["flop_rate"]:
        sums = ", ".join(microseconds(floor["compute_seconds"] or 0) for floor in floors)
        notes.append(f"- Only the arithmetic, at {rate / 1e9:,.0f} GFLOP/s, takes {sums}.")
    return notes


def _line(heading: str, cells: Iterable[str]) -> str:
    return f"| {' | '.join([heading, *cells])} |"


def _time(row: Row, arm: str, rivals: list[str]) -> str:
    result = best_result(row, arm)
    if result is None or result["seconds"] is None:
        return result["status"] if result else _ABSENT
    text = microseconds(result["seconds"])
    quickest = min(filter(None, (seconds_of(row, rival) for rival in rivals)))
    return f"**{text}**" if result["seconds"] == quickest else text


def _ratio(value: float | None) -> str:
    return _ABSENT if value is None else f"{value:.2f}"


def _over_floor(row: Row) -> str:
    ours = seconds_of(row, FUSED)
    return _ratio(ours / row["floor"]["seconds"] if ours else None)


def _noise(row: Row) -> str:
    first, second = seconds_of(row, FUSED), seconds_of(row, FUSED_AGAIN)
    return f"{second / first - 1:+.1%}" if first and second else _ABSENT


def _error(rows: list[Row], arm: str) -> str:
    """Among the results that the table shows."""
    results = filter(None, (best_result(row, arm) for row in rows))
    errors = [result["error"] for result in results if result["error"] is not None]
    return f"{max(errors):.1e}" if errors else _ABSENT
