"""`ExpertParallel` on Gloo ranks over loopback, and on NCCL. The cases are in ranks.py."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import samples
import switchglu
from samples import PREFIX
from with_torch import torch

ranks = pytest.importorskip("ranks")
ExpertParallel = ranks.ExpertParallel

RANKS = 4
ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
EXAMPLE = Path(__file__).parents[2] / "examples" / "expert_parallel.py"
both_routes = pytest.mark.parametrize("sharded", [False, True], ids=["replicated", "sharded"])


def output_of(command):
    """If the command hangs, none of its processes is left behind."""
    with subprocess.Popen(
        command, env=os.environ | ENVIRONMENT, stdout=subprocess.PIPE, start_new_session=True
    ) as process:
        try:
            output, _ = process.communicate(timeout=300)
        except BaseException:
            os.killpg(process.pid, signal.SIGTERM)
            raise
    assert process.returncode == 0
    return output.decode()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = samples.write_model(tmp_path_factory.mktemp("ranks"), ranks.WEIGHTS)
    (folder / "one").mkdir()
    samples.write_model(folder / "one", {name: t[:1] for name, t in ranks.WEIGHTS.items()})
    return folder


@pytest.fixture(scope="module")
def outcomes(folder):
    """Each rank's."""
    statuses = output_of([sys.executable, ranks.__file__, folder, str(RANKS)])
    assert json.loads(statuses) == [0, 0, 0, -signal.SIGKILL]
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(RANKS)]


def assert_passed(outcomes, name, members):
    for rank in members:
        assert outcomes[rank][name] == "passed", f"rank {rank}: {outcomes[rank][name]}"


@both_routes
@pytest.mark.parametrize("group", ranks.GROUPS)
@pytest.mark.parametrize("case", ranks.CASES)
def test_a_case(outcomes, case, group, sharded):
    assert_passed(outcomes, ranks.name_of(case, group, sharded), ranks.GROUPS[group])


@both_routes
@pytest.mark.parametrize("fate", ["stalls", "dies"])
def test_a_lost_rank_gives_the_others_an_error(outcomes, fate, sharded):
    assert_passed(outcomes, ranks.name_of(fate, "4 ranks", sharded), range(RANKS - 1))


def test_a_rank_outside_the_group(outcomes):
    assert_passed(outcomes, "outside, 2 ranks", [0, 2])


def test_without_a_group(folder):
    with pytest.raises(RuntimeError, match="start with torchrun"):
        ExpertParallel.load(folder, PREFIX)
    with pytest.raises(ValueError, match="load chooses the experts"):
        ExpertParallel.load(folder, PREFIX, experts=range(2))
    with pytest.raises(TypeError, match=r"expected a switchglu\.torch\.SwitchGLU"):
        ExpertParallel(switchglu.SwitchGLU.load(folder, PREFIX))


@both_routes
def test_one_rank(folder, device, sharded, tmp_path, monkeypatch):
    """NCCL allows a GPU no more."""
    for library in ("GLOO", "NCCL"):
        monkeypatch.setenv(f"{library}_SOCKET_IFNAME", "lo")
    backend = "nccl" if device.type == "cuda" else "gloo"
    address = f"file://{tmp_path}/rendezvous"
    torch.distributed.init_process_group(backend, address, ranks.TIMEOUT, 1, 0)
    try:
        rank = ranks.Rank(folder, None, sharded, device)
        ranks.types_and_shapes(rank)
        ranks.ids_that_are_no_experts(rank)
        ranks.batch_invariance(rank)
        arguments = rank.inputs()
        assert torch.equal(rank.layer(*arguments), rank.whole(*arguments))
    finally:
        torch.distributed.destroy_process_group()


def test_the_example_under_torchrun(folder):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command = [*torchrun, "--standalone", "--local-addr=127.0.0.1", EXAMPLE, folder, PREFIX]
    lines = sorted(
        re.findall(r"rank \d: experts (.*), relative difference (.*)", output_of(command))
    )
    assert [share for share, _ in lines] == ["range(0, 3)", "range(3, 7)"]
    assert all(float(difference) < 2e-5 for _, difference in lines)
