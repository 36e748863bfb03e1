"""What `scripts/run` builds for, with stand-ins for the driver, the compiler and pip."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
NVIDIA_SMI = 'if [ "$1" = --list-gpus ]; then echo GPU 0; else printf "%s\\n" $CARDS; fi'
NVCC = """if [ "$1" = --version ]; then echo "Cuda compilation tools, release $RELEASE, V0"
else printf "compute_%s\\n" 50 61 75 80 86 89 90; fi"""


@pytest.fixture
def run(tmp_path):
    """Gives the CMake variables that pip got, and what the script said."""
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    programs = tmp_path / ".venv/bin"
    programs.mkdir(parents=True)
    for name, text in {
        "nvidia-smi": NVIDIA_SMI,
        "nvcc": NVCC,
        "dpkg-query": "printf installed",
        "python": f'printf "%s\\n" "$@" > "{tmp_path}/arguments"',
        "pip": "",
        "switchglu": "",
    }.items():
        (programs / name).write_text(f"#!/bin/sh\n{text}\n")
        (programs / name).chmod(0o755)

    def run(cards, **variables):
        usual = {"PATH": f"{programs}:{os.defpath}", "CARDS": cards, "RELEASE": "12.4"}
        result = subprocess.run(
            [tmp_path / "scripts/run"], env=usual | variables, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
        lines = (tmp_path / "arguments").read_text().splitlines()
        defined = dict(line.split("define.")[1].split("=") for line in lines if "define." in line)
        return defined["SWITCHGLU_CUDA"], defined.get("CMAKE_CUDA_ARCHITECTURES"), result.stderr

    return run


@pytest.mark.parametrize(
    ("cards", "variables", "cuda", "architectures", "reason"),
    [
        ("9.0 8.0 9.0", {}, "ON", "80;90", "Building switchglu with CUDA ON"),
        ("7.5", {}, "OFF", None, "sm_75 is not used: the kernels need sm_80"),
        ("6.1 8.9", {}, "ON", "89", "sm_61 is not used"),
        ("12.0 9.0", {}, "ON", "90", "nvcc does not know sm_120"),
        ("8.9", {"RELEASE": "11.8"}, "OFF", None, "nvcc is from CUDA 11"),
        ("[N/A]", {}, "OFF", None, "set CUDAARCHS"),
        ("8.9", {"CUDAARCHS": "80-real;86"}, "ON", "80-real;86", "CUDA ON"),
        ("7.5", {"SWITCHGLU_CUDA": "ON"}, "ON", None, "sm_75 is not used"),
        ("8.9", {"SWITCHGLU_CUDA": "OFF"}, "OFF", None, "CUDA OFF"),
    ],
)
def test_it_builds_for_what_can_run(run, cards, variables, cuda, architectures, reason):
    *chosen, said = run(cards, **variables)
    assert chosen == [cuda, architectures]
    assert reason in said
