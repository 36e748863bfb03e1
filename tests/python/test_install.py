"""Each way to install what is committed, into a new environment outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import texts

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.long


def run(*command, **keywords):
    result = subprocess.run(command, capture_output=True, text=True, check=False, **keywords)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_the_installed_command_runs(tmp_path, monkeypatch, source):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    run(sys.executable, "-m", "venv", "env")
    python, command = tmp_path / "env/bin/python", tmp_path / "env/bin/switchglu"

    # Once is enough for the CUDA code, which takes most of a build's time.
    cuda = "ON" if source == "wheel" and shutil.which("nvcc") else "OFF"
    option = f"--config-setting=cmake.define.SWITCHGLU_CUDA={cuda}"
    package = f"git+file://{ROOT}"
    if source != "git":
        run("git", "clone", ROOT, "source")
        run(python, "-m", "pip", "install", "build")
        run(python, "-m", "build", f"--{source}", "--outdir=dist", option, "source")
        shutil.rmtree("source")
        (package,) = Path("dist").iterdir()
    run(python, "-m", "pip", "install", option, package)

    (installed,) = tmp_path.glob("env/lib/*/site-packages/switchglu")
    assert {"py.typed", "_core.pyi"} <= {path.name for path in installed.iterdir()}

    without_gpu = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    assert "fused" in run(command, "bench", "--tokens", "1", env=without_gpu)
    generate = [
        command,
        "generate",
        "-m",
        texts.QWEN,
        "-p",
        texts.question(),
        "-n",
        "32",
        "-t",
        "0",
    ]
    ids = run(*generate, "--print-token-ids", env=without_gpu).splitlines()[-1]
    assert ids == str(texts.expected()["greedy_ids"])

    refusal = subprocess.run(
        [*generate, "--device", "cuda"],
        env=without_gpu,
        capture_output=True,
        text=True,
        check=False,
    )
    assert {"ON": "sees no GPU", "OFF": "without CUDA"}[cuda] in texts.error_line(refusal)
