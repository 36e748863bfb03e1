"""`python -m bench.peers.render FILE.json`: the table and the chart, which need only matplotlib."""

import argparse
from pathlib import Path

from . import chart, report, table


def render(path: Path) -> None:
    """Prints the table, and writes it and the chart beside the JSON."""
    results = report.load(path)
    text = table.markdown(results)
    print(text, flush=True)
    path.with_suffix(".md").write_text(text)
    chart.draw(results, path.with_suffix(".svg"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m bench.peers.render")
    parser.add_argument("json", type=Path, help="as written by python -m bench.peers")
    render(parser.parse_args().json)
