"""The measuring of bench/peers, on the CPU."""

import dataclasses
import functools
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import oracle
from switchglu.cli.shapes import Shape

torch = pytest.importorskip("torch")

from bench.peers import arms, checkpoints, reference, rehearsal, report  # noqa: E402
from bench.peers.arms import ours  # noqa: E402
from bench.peers.arms.arm import Arm  # noqa: E402
from bench.peers.compare import compare  # noqa: E402
from bench.peers.trial import Trial  # noqa: E402
from bench.peers.weights import Format, random_weights  # noqa: E402
from bench.peers.workload import SCHEMES, Workload, draw_calls  # noqa: E402
from bench.report import save  # noqa: E402

ROOT = Path(__file__).parents[2]
PLAIN = Shape(128, 64, 8, 2)
CLIPPED = Shape(128, 64, 8, 2, mode="mxfp4", bias=True, activation="clipped_swiglu")


def workload(shape=PLAIN, skewed=False):
    return Workload("tiny", shape, [1, 5], skewed, "cpu", cold_bytes=300_000)


def few_calls(shape, tokens):
    return draw_calls(workload(shape), tokens, expert_bytes=10**9, turn=2)


def to_numpy(tensor):
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.numpy()


@pytest.mark.parametrize(("shape", "format"), [(PLAIN, Format.AFFINE), (CLIPPED, Format.MXFP4)])
def test_reference_agrees_with_the_oracle(shape, format):
    weights, inputs = random_weights(shape, format, "cpu"), few_calls(shape, 9)[0]
    stored = {name: to_numpy(tensor) for name, tensor in checkpoints.as_mlx(weights).items()}
    arrays = map(to_numpy, (inputs.x, inputs.ids, inputs.scores))
    expected = oracle.switch_glu(stored, checkpoints.PREFIX, *arrays, activation=shape.activation)
    np.testing.assert_allclose(reference.expected_output(weights, inputs), expected, atol=1e-12)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_scheme_loads_through_its_importer_and_is_right(scheme):
    run = dataclasses.replace(workload(Shape(128, 128, 4, 2)), scheme=scheme, group_size=32)
    (result,) = Trial({"ours": ours.load(run)[report.FUSED]}, few_calls(run.shape, 3)).results
    assert result["status"] == "ok", result


def test_each_format_holds_its_own_values():
    affine, zero_point, rounded = (
        random_weights(PLAIN, format, "cpu").down
        for format in (Format.AFFINE, Format.ZERO_POINT, Format.BFLOAT16)
    )
    exact = zero_point.matrix(3)
    code = int(zero_point.codes[3, 5, 1]) >> 4
    assert (
        exact[5, 3] == (code - int(zero_point.zeros[3, 5, 0])) * zero_point.scales[3, 5, 0].item()
    )
    assert torch.equal(rounded.matrix(3), exact.bfloat16().double())
    assert 0 < (affine.matrix(3) - exact).norm() < 1e-2 * exact.norm()


@pytest.mark.parametrize(("skewed", "touched"), [(False, 8), (True, 2)])
def test_routings(skewed, touched):
    calls = draw_calls(workload(skewed=skewed), 100, expert_bytes=1, turn=3)
    assert len(calls) == 66
    assert {call.experts_touched() for call in calls} == {touched}
    assert all((call.ids[:, 0] != call.ids[:, 1]).all() for call in calls)
    assert len({tuple(call.ids[0].tolist()) for call in calls}) > 10


def test_only_a_right_variant_gets_a_time():
    weights, count = random_weights(PLAIN, Format.AFFINE, "cpu"), iter(range(10**6))
    one_token_off = torch.ones(400, 1)
    one_token_off[7] = 1.2
    changes = {
        "right": lambda y: y,
        "scaled": lambda y: 1.05 * y,
        "nan": lambda y: y * torch.nan,
        "one token": lambda y: y * one_token_off,
        "later": lambda y: y * (next(count) < 4),
        "short": lambda y: y[:1],
        "raises": lambda y: 1 / 0,
    }

    def stage(change, inputs, copy):
        return lambda: change(reference.expected_output(weights, inputs))

    stages = {name: functools.partial(stage, change) for name, change in changes.items()}
    trial = Trial({"peer": Arm(weights, 1, lambda tokens: stages)}, few_calls(PLAIN, 400))
    assert trial.time([lambda: 6.0], seconds=0) == [3.0]
    assert {r["variant"]: (r["status"], bool(r["seconds"])) for r in trial.results} == {
        "right": ("ok", True),
        **dict.fromkeys(["scaled", "nan", "one token", "later"], ("wrong", False)),
        **dict.fromkeys(["short", "raises"], ("failed", False)),
    }


@pytest.mark.parametrize("shape", [PLAIN, CLIPPED])
def test_a_run_goes_on_without_a_missing_peer(shape, monkeypatch, tmp_path):
    absent = dataclasses.replace(arms.PEERS["marlin"], packages=["no-such-wheel"])
    monkeypatch.setitem(arms.PEERS, "marlin", absent)
    path, lengths = tmp_path / "tiny.json", []
    for partial in compare(workload(shape), ["humming", "marlin"], {"humming": "it crashed"}, 0):
        save(partial, path)
        lengths.append(len(report.load(path)["rows"]))

    saved = report.load(path)
    assert lengths == [1, 2]
    assert saved["arms"]["humming"]["skipped"] == "it crashed"
    assert saved["arms"]["marlin"]["skipped"].endswith("not installed: no-such-wheel")
    assert saved["arms"]["fused"]["format"].startswith(shape.mode)
    for row in saved["rows"]:
        assert [(r["arm"], r["status"]) for r in row["results"]] == [(n, "ok") for n in report.OURS]
        assert min(row["floor"]["seconds"], report.seconds_of(row, "fused")) > 0


@pytest.mark.parametrize(
    ("shape", "scheme", "peers"),
    [
        (PLAIN, "fp8", "humming vllm_triton deep_gemm"),
        (PLAIN, "awq", "humming marlin triton_kernels grouped_mm mlx"),
        (CLIPPED, "mlx", "humming marlin triton_kernels grouped_mm mlx"),
    ],
)
def test_the_peers_that_suit_a_gpu(shape, scheme, peers):
    run = dataclasses.replace(workload(shape), device="cuda", scheme=scheme)
    assert [name for name, peer in arms.PEERS.items() if peer.suits(run)] == peers.split()


def test_the_fused_path_is_asserted(monkeypatch):
    monkeypatch.setenv("SWITCHGLU_FUSED_MAX_DFF", "32")
    row = next(compare(workload(), [], {}, 0))["rows"][0]
    assert [result["status"] for result in row["results"]] == ["failed", "failed", "ok"]
    assert "the path is gather_qmm, not fused" in row["results"][0]["reason"]


@pytest.mark.parametrize("shape", [PLAIN, CLIPPED])
def test_grouped_mm(shape):
    pytest.importorskip("transformers.integrations.moe")
    assert rehearsal.rehearse(["grouped_mm"], workload(shape), timeout=600) == {}
    row = next(compare(workload(shape), ["grouped_mm"], {}, 0))["rows"][0]
    assert report.best_result(row, "grouped_mm")["status"] == "ok"


@pytest.mark.parametrize("shape", [PLAIN, CLIPPED])
def test_mlx(shape, monkeypatch):
    pytest.importorskip("mlx_lm")
    anywhere = dataclasses.replace(arms.PEERS["mlx"], devices=("cpu", "cuda"))
    monkeypatch.setitem(arms.PEERS, "mlx", anywhere)
    row = next(compare(workload(shape), ["mlx"], {}, 0))["rows"][0]
    assert report.best_result(row, "mlx")["status"] == "ok"


@pytest.mark.parametrize(
    ("peer", "shape", "bits"),
    [
        ("q4_0", PLAIN, 4),
        ("q4_k", Shape(256, 256, 4, 2), 4),
        ("mxfp4", CLIPPED, 4),
        ("q8_0", PLAIN, 8),
    ],
)
def test_ggml(peer, shape, bits):
    pytest.importorskip("llama_cpp")
    floats = dataclasses.replace(workload(shape), dtype="float32", bits=bits)
    results = next(compare(floats, [peer], {}, 0))
    assert {result["status"] for result in results["rows"][0]["results"]} == {"ok"}
    assert report.speedup(results["rows"][0]) > 0
    assert results["arms"][peer]["features"]


def test_a_rehearsal_on_the_cpu_keeps_to_one_thread(monkeypatch):
    weights, callers = random_weights(PLAIN, Format.AFFINE, "cpu"), set()

    def call(inputs):
        callers.add(threading.current_thread())
        return reference.expected_output(weights, inputs)

    stages = {"only": lambda inputs, copy: functools.partial(call, inputs)}
    arm = Arm(weights, 1, lambda tokens: stages)
    monkeypatch.setitem(arms.PEERS, "peer", SimpleNamespace(load=lambda workload: arm))
    rehearsal._perform("peer", workload())
    assert callers == {threading.current_thread()}


def test_rehearsal_gives_the_reason(capfd):
    reason = rehearsal.rehearse(["marlin"], workload(), timeout=600)["marlin"]
    assert reason.endswith(("not installed: sglang", "device, format or type"))
    assert "Traceback" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("script", "reason"),
    [("kill -KILL $$", "ended with status -9"), ("exec sleep 60", "took more than 2 s")],
)
def test_rehearsal_survives_its_child(script, reason, monkeypatch, tmp_path):
    child = tmp_path / "python"
    child.write_text(f"#!/bin/sh\n{script}\n")
    child.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(child))
    assert rehearsal.rehearse(["marlin"], workload(), 2) == {"marlin": f"its rehearsal {reason}"}


def test_an_unknown_peer_is_refused():
    command = [sys.executable, "-m", "bench.peers", "--peers", "marlin,other"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert result.returncode == 2
    assert "--peers is 'marlin,other': expected some of humming,marlin" in result.stderr
