"""`python -m bench.engines.render FILE.json`: the table and the chart, which need no GPU."""

import argparse
import json
from pathlib import Path

from matplotlib.axes import Axes

from ..chart import BLUE, GREEN, ORANGE, chart, style_axes
from ..report import format_spread
from .report import AFFINE, GGUF, LLAMA_CPP, PEERS, VLLM, Report, best, median, speedups

_COLORS = {AFFINE: BLUE, VLLM: ORANGE, GGUF: "#79aaf0", LLAMA_CPP: GREEN}


def markdown(report: Report) -> str:
    workloads = report["workloads"]
    rows = [["Engine", "Format", *workloads], ["---", "---", *["---:"] * len(workloads)]]
    notes = [", ".join(f"{name} {version}" for name, version in report["versions"].items())]
    for name, arm in report["arms"].items():
        found = {each: best(report, name, each) for each in workloads}
        cells = [format_spread(rates, ",.0f") for _, rates in found.values()]
        rows.append([arm["engine"], arm["format"], *cells])
        if name in PEERS:
            settings = "; ".join(f"{each}: `{found[each][0]}`" for each in workloads)
            notes.append(f"{arm['engine']}'s settings. {settings}")
    ratios = [speedups(report, each) for each in workloads]
    rows += [[f"Over {peer}", "", *(f"{each[peer]:.2f}" for each in ratios)] for peer in ratios[0]]
    title = f"{_describe(report)}. These are tokens a second, as medians and ranges."
    lines = [title, "", *(f"| {' | '.join(row)} |" for row in rows), ""]
    return "\n".join([*lines, *(f"- {note}" for note in notes)]) + "\n"


def draw(report: Report, path: Path) -> None:
    """The workloads' rates span two orders of magnitude, so each has an axis of its own."""
    with chart(path, "Speed of a whole model", legend_columns=2) as figure:
        body = figure.add_subfigure(figure.add_gridspec()[0])
        body.suptitle(f"{_describe(report)}. Labels are medians.", size=10)
        workloads = report["workloads"]
        for index, workload in enumerate(workloads):
            _draw_panel(body.add_subplot(1, len(workloads), index + 1), report, workload)
        first = body.axes[0]
        first.set_ylabel("Tokens a second")
        for bars, name in zip(first.containers, report["arms"], strict=True):
            bars.set_label("{engine}: {format}".format_map(report["arms"][name]))


def render(path: Path) -> None:
    """Prints the table, and writes the chart beside the JSON."""
    report: Report = json.loads(path.read_text())
    print(markdown(report), flush=True)
    draw(report, path.with_suffix(".svg"))


def _draw_panel(axes: Axes, report: Report, workload: str) -> None:
    for place, name in enumerate(report["arms"]):
        bars = axes.bar(place, median(report, name, workload), 0.92, color=_COLORS[name])
        weight = "normal" if name in PEERS else "bold"
        axes.bar_label(bars, fmt="{:,.0f}", padding=3, size=9, weight=weight)
    ratios = speedups(report, workload).items()
    over = ", ".join(f"{ratio:.2f}\N{MULTIPLICATION SIGN} {peer}" for peer, ratio in ratios)
    axes.set_xlabel(f"{workload}\n{over}")
    axes.set_xticks([])
    axes.yaxis.set_major_formatter("{x:,g}")
    axes.locator_params(axis="y", nbins=5)
    axes.margins(y=0.1)
    style_axes(axes)


def _describe(report: Report) -> str:
    return f"{report['model']}, {report['machine']}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m bench.engines.render")
    parser.add_argument("json", type=Path, help="as written by python -m bench.engines")
    render(parser.parse_args().json)
