"""The table and the chart of bench/engines, from made-up samples."""

from pathlib import Path
from xml.etree import ElementTree

import pytest

from bench.engines.render import markdown, render
from bench.engines.report import AFFINE, GGUF, LLAMA_CPP, VLLM, Arm, Report, Turn
from bench.report import save

WORKLOADS = {"1 stream": 1, "32 streams": 10, "Prefill at 4,096": 100}
ENGINES = {AFFINE: "switchglu", VLLM: "vLLM", GGUF: "switchglu", LLAMA_CPP: "llama.cpp"}
ARMS = tuple(ENGINES)
# Each has a round, an arm, settings and rates. The quickest single run has the slower settings.
TURNS = [
    (1, AFFINE, "fused", [590, 600]),
    (1, VLLM, "stock", [200]),
    (1, GGUF, "fused", [450]),
    (1, LLAMA_CPP, "-fa off", [100, 400]),
    (1, LLAMA_CPP, "-fa on", [280, 300]),
    (2, AFFINE, "fused", [700]),
    (2, LLAMA_CPP, "-fa on", [310]),
]


def made_up(arms: tuple[str, ...]) -> Report:
    return Report(
        model="A model",
        machine="A card",
        prompt_tokens=128,
        new_tokens=256,
        workloads=list(WORKLOADS),
        versions={"switchglu": "1.2"},
        arms={name: Arm(engine=ENGINES[name], format=f"{name}'s format") for name in arms},
        turns=[
            Turn(round=n, arm=arm, workload=name, settings=own, rates=[scale * r for r in rates])
            for n, arm, own, rates in TURNS
            for name, scale in WORKLOADS.items()
            if arm in arms
        ],
    )


def test_the_table_pools_the_rounds_of_the_quickest_settings() -> None:
    text = markdown(made_up(ARMS))
    assert "| switchglu | switchglu-affine's format | 600 (590 to 700) | 6,000 (5,900 to" in text
    assert "| vLLM | vllm's format | 200 | 2,000 | 20,000 |" in text
    assert "| llama.cpp | llama.cpp's format | 300 (280 to 310) |" in text
    assert "| Over vLLM |  | 3.00 | 3.00 | 3.00 |" in text
    assert "| Over llama.cpp |  | 1.50 | 1.50 | 1.50 |" in text
    assert all(part in text for part in ("A card", "switchglu 1.2", "1 stream: `-fa on`"))
    assert "-fa off" not in text


@pytest.mark.parametrize("arms", [ARMS, (AFFINE, GGUF)], ids=["all", "without peers"])
def test_a_saved_report_is_drawn_again(
    arms: tuple[str, ...], tmp_path: Path, capsys: pytest.CaptureFixture[str]
) -> None:
    save(made_up(arms), tmp_path / "report.json")
    render(tmp_path / "report.json")
    assert capsys.readouterr().out.strip() == markdown(made_up(arms)).strip()
    chart = (tmp_path / "report.svg").read_text()
    assert ElementTree.fromstring(chart).tag.endswith("svg")
    # Matplotlib draws a text as paths, and keeps it in a comment.
    assert all(text in chart for text in ("A card", "<!-- 45,000 -->", *WORKLOADS))
    assert [name for name in ARMS if f"{name}'s format" in chart] == list(arms)
    assert ("3.00\N{MULTIPLICATION SIGN} vLLM" in chart) == (VLLM in arms)
