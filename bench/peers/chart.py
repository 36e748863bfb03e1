"""A report as a bar chart.

Times span two orders of magnitude, so a bar is a speed relative to the floor of its token count.
"""

from pathlib import Path

from matplotlib.axes import Axes

from ..chart import BLUE, GREEN, INK, ORANGE, chart, style_axes
from .report import FUSED, Report, describe, microseconds, peers_run, seconds_of, speedup

_COLORS = {
    FUSED: BLUE,
    "humming": ORANGE,
    "marlin": GREEN,
    "triton_kernels": "#cc79a7",
    "vllm_triton": "#8250df",
    "deep_gemm": "#d55e00",
    "mlx": "#6e4b1f",
}
_GREY = "#8c959f"
_GROUP_WIDTH = 0.84


def draw(report: Report, path: Path) -> None:
    arms = [FUSED, *peers_run(report)]
    with chart(path, "Speed of one MoE expert layer", legend_columns=len(arms)) as figure:
        axes = figure.add_subplot()
        for arm in arms:
            _draw_bars(axes, report, arm, arms)
        _draw_frame(axes, report)


def _draw_bars(axes: Axes, report: Report, arm: str, arms: list[str]) -> None:
    width = _GROUP_WIDTH / len(arms)
    shift = (arms.index(arm) + 0.5) * width - _GROUP_WIDTH / 2
    places, heights, labels = [], [], []
    for index, row in enumerate(report["rows"]):
        if seconds := seconds_of(row, arm):
            places.append(index + shift)
            heights.append(100 * row["floor"]["seconds"] / seconds)
            labels.append(microseconds(seconds))
    if places:
        label, color = report["arms"][arm]["label"], _COLORS.get(arm, _GREY)
        bars = axes.bar(places, heights, 0.92 * width, label=label, color=color)
        weight = "bold" if arm == FUSED else "normal"
        axes.bar_label(bars, labels, padding=3, rotation=90, size=8, weight=weight)


def _draw_frame(axes: Axes, report: Report) -> None:
    ticks = []
    for row in report["rows"]:
        ratio = speedup(row)
        ticks.append(
            f"{row['tokens']:,} token{'s' if row['tokens'] > 1 else ''}"
            + (f"\n{ratio:.2f}\N{MULTIPLICATION SIGN} next best" if ratio else "")
        )
    axes.set_xticks(range(len(ticks)), ticks)
    axes.set_yticks(range(0, 101, 25), [f"{percent}%" for percent in range(0, 101, 25)])
    axes.set_ylim(0, max(108, axes.get_ylim()[1]))
    axes.set_ylabel("Share of the hardware's limit")
    axes.set_title(f"{describe(report)}. Labels are microseconds.", size=10)
    axes.axhline(100, color=INK, linewidth=0.8, linestyle="--")
    style_axes(axes)
