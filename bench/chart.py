"""The look that the benchmarks' bar charts share."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

BLUE, ORANGE, GREEN, INK = "#0b5cd5", "#e69f00", "#3aa68b", "#24292f"
"""Blue is switchglu's."""
# The salt makes an SVG's ids, and so its bytes, repeat.
_STYLE = {"svg.hashsalt": "switchglu", "font.size": 10, "text.color": INK}


@contextmanager
def chart(path: Path, title: str, legend_columns: int) -> Iterator[Figure]:
    """Yields an empty figure, and then saves it with a title and a legend of the labelled bars."""
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type, unused-ignore]
        figure = Figure(figsize=(10, 4.6), layout="constrained", facecolor="white")
        yield figure
        figure.suptitle(f"{title}: higher is better", weight="bold", size=13)
        figure.legend(loc="outside lower center", ncols=legend_columns, frameon=False)
        figure.savefig(path, metadata={"Date": None})


def style_axes(axes: Axes) -> None:
    axes.grid(axis="y", color="#e4e7ea")
    axes.set_axisbelow(True)
    axes.tick_params(length=0)
    axes.spines[["top", "right", "left"]].set_visible(False)
