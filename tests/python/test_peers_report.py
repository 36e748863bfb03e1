"""The table and the chart of bench/peers, from JSON alone."""

import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from bench.peers import report, table
from bench.report import save

ROOT = Path(__file__).parents[2]


def arm(label, skipped=None):
    return {"label": label, "format": "int4", "packages": {"wheel": "1.0"}, "skipped": skipped}


def result(name, microseconds, variant="only", error=2e-3):
    return {
        "arm": name,
        "variant": variant,
        "status": "ok" if microseconds else "wrong",
        "seconds": microseconds and microseconds * 1e-6,
        "spread": microseconds and 0.01,
        "error": error,
        "reason": None if microseconds else "the error is large",
    }


def row(tokens, floor, *results):
    times = {"seconds": floor * 1e-6, "read_seconds": floor * 1e-6, "compute_seconds": None}
    return {"tokens": tokens, "calls": 4, "floor": times, "results": list(results)}


@pytest.fixture
def results():
    one = [result("fused", 10), result("fused_again", 10.2), result("unfused", 12)]
    one += [result("humming", 30, "H100", 9e-3), result("humming", 25, "H20"), result("marlin", 28)]
    many = [result("fused", 1000), result("fused_again", 990), result("unfused", 1200)]
    many += [result("humming", None, "H100", 1.4), result("humming", 900, "H20", 5e-3)]
    many += [result("marlin", None, error=None)]
    return {
        "name": "tiny",
        "weights": "AWQ, 4 bits in groups of 128",
        "routing": "uniform",
        "dtype": "bfloat16",
        "machine": "A card",
        "flop_rate": None,
        "arms": {
            "fused": arm("switchglu"),
            "fused_again": arm("switchglu, again"),
            "unfused": arm("switchglu, unfused"),
            "humming": arm("Humming"),
            "marlin": arm("Marlin"),
            "grouped_mm": arm("grouped_mm", skipped="not installed"),
        },
        "rows": [row(1, 8, *one), row(4096, 400, *many)],
    }


def test_table(results):
    lines = table.markdown(results).splitlines()
    assert lines[2:12] == [
        "| Tokens | 1 | 4,096 |",
        "| --- | ---: | ---: |",
        "| Floor | 8.00 | 400 |",
        "| switchglu | **10.0** | 1,000 |",
        "| switchglu, unfused | 12.0 | 1,200 |",
        "| Humming | 25.0 | **900** |",
        "| Marlin | 28.0 | wrong |",
        "| Best peer over fused | 2.50 | 0.90 |",
        "| Fused over floor | 1.25 | 2.50 |",
        "| Noise: fused, timed again | +2.0% | -1.0% |",
    ]
    assert "| Humming | int4 | wheel 1.0 | 5.0e-03 |" in lines
    assert "- Only reading the experts takes 8.00, 400." in lines
    assert "- grouped_mm was skipped: not installed" in lines
    assert "- Humming (H100), tokens 4,096, wrong: the error is large" in lines


def test_no_ratio_without_a_right_peer_or_a_right_fused_path():
    assert report.speedup(row(1, 8, result("fused", 10), result("unfused", 12))) is None
    assert report.speedup(row(1, 8, result("fused", None), result("marlin", 28))) is None


def test_rendering_needs_only_the_json(results, tmp_path):
    pytest.importorskip("matplotlib")
    path = tmp_path / "qwen1.5-moe.json"
    save(results, path)
    script = (
        "import runpy, sys; sys.modules.update(torch=None, switchglu=None); "
        "runpy.run_module('bench.peers.render', run_name='__main__')"
    )
    charts = []
    for _ in range(2):
        subprocess.run([sys.executable, "-c", script, path], cwd=ROOT, check=True)
        charts.append((tmp_path / "qwen1.5-moe.svg").read_text())

    assert (tmp_path / "qwen1.5-moe.md").read_text() == table.markdown(results)
    assert charts[0] == charts[1]
    assert ElementTree.fromstring(charts[0]).tag.endswith("svg")
    # Text is drawn as outlines, each after a comment that holds it.
    for text in ("Humming", "25.0", "900", "2.50\N{MULTIPLICATION SIGN} next best"):
        assert f"<!-- {text} -->" in charts[0]
    for text in ("grouped_mm", "30.0"):
        assert f"<!-- {text} -->" not in charts[0]
