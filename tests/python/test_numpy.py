"""Calls on NumPy arrays, and the rest of a layer's surface."""

import re
import subprocess
import sys
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ml_dtypes import bfloat16

import oracle
from samples import EXPERTS, HIDDEN, PREFIX, inputs
from switchglu import SwitchGLU


def unaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


LAYOUTS = {
    "fortran": np.asfortranarray,
    "strided": lambda array: np.repeat(array, 2, axis=-1)[..., ::2],
    "reversed": lambda array: array[::-1].copy()[::-1],
    "swapped": lambda array: array.astype(array.dtype.newbyteorder()),
    "unaligned": unaligned,
    "read-only": lambda array: np.broadcast_to(array, array.shape),
}


@given(
    leading=st.lists(st.integers(0, 4), max_size=3),
    top_k=st.integers(1, 5),
    dtype=st.sampled_from([np.float32, np.float16, bfloat16]),
    count=st.sampled_from([2, 3]),
)
def test_any_leading_shape_and_type(layer, weights, leading, top_k, dtype, count):
    arguments = inputs(leading, top_k, dtype)[:count]
    y = layer(*arguments)
    assert (type(y), y.dtype) == (np.ndarray, dtype)
    oracle.assert_close(y, oracle.switch_glu(weights, PREFIX, *arguments))


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_layout_does_not_change_the_result(layer, layout):
    assert np.array_equal(layer(*map(layout, inputs())), layer(*inputs()))


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", ">u2", "i4", "u4", "u8"])
def test_any_integer_type_of_indices(layer, dtype):
    x, indices, scores = inputs()
    indices[0, 0] = -1
    assert np.array_equal(layer(x, indices.astype(dtype), scores), layer(x, indices, scores))


def test_lists_and_float64_scores(layer):
    x, indices, scores = inputs()
    expected = layer(x, indices, scores)
    assert np.array_equal(layer(x, indices.tolist(), scores.tolist()), expected)
    assert np.array_equal(layer(x, indices, scores.astype(np.float64)), expected)
    assert np.array_equal(layer(x[0], [3], [1]), layer(x[0], [3])[0])


def test_id_that_wraps_to_an_expert_is_none(layer):
    assert not layer(inputs()[0][0], [2**32, EXPERTS, -1], [1, np.nan, 1]).any()


@pytest.mark.parametrize(
    ("position", "change", "message"),
    [
        (0, lambda x: x.astype(np.float64), "x is float64"),
        (0, lambda x: x.astype(np.int32), "x is int32: expected float32"),
        (0, lambda x: None, "x is object"),
        (0, lambda x: x[:, 1:], f"x has shape [5, 127]: expected [5, {HIDDEN}]"),
        (1, lambda i: i.astype(np.float32), "indices is float32"),
        (1, lambda i: i > 0, "indices is bool"),
        (1, lambda i: [[0], [0, 1]], "indices is not an array"),
        (1, lambda i: 0, "indices has shape []"),
        (1, lambda i: i[:4], "for indices of shape [4, 2]"),
        (1, lambda i: np.zeros((5, 33), int), "top_k is 33"),
        (2, lambda s: s[:, :1], "scores has shape [5, 1]: expected [5, 2]"),
    ],
)
def test_wrong_argument(layer, position, change, message):
    arguments = list(inputs())
    arguments[position] = change(arguments[position])
    with pytest.raises(ValueError, match=re.escape(message)):
        layer(*arguments)


def test_result_too_large_for_memory(layer):
    with pytest.raises(MemoryError):
        layer(np.broadcast_to(np.float32(0), (2**45, HIDDEN)), [0])


def test_inputs_are_not_copied(layer):
    x, indices, scores = inputs((1024,))

    def peak(x):
        tracemalloc.start()
        layer(x, indices, scores)
        _, size = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return size

    assert peak(LAYOUTS["fortran"](x)) - peak(LAYOUTS["read-only"](x)) > 0.9 * x.nbytes


def test_threads_share_a_layer(layer):
    batches = [inputs((tokens,)) for tokens in range(1, 60)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda batch: layer(*batch), batches))
    for batch, result in zip(batches, results, strict=True):
        assert np.array_equal(result, layer(*batch))


def test_python_runs_during_a_call(layer):
    arguments = inputs((8192,), top_k=8)
    called = threading.Event()
    call = threading.Thread(target=lambda: (layer(*arguments), called.set()))
    interval = sys.getswitchinterval()
    # With so long an interval, a thread keeps the interpreter until it lets go.
    sys.setswitchinterval(60)
    try:
        call.start()
        turns = 0
        while not called.is_set():
            turns += 1
            time.sleep(0)
    finally:
        sys.setswitchinterval(interval)
        call.join()
    assert turns > 2


def test_batch_invariance(weights):
    layer = SwitchGLU.from_weights(weights, PREFIX, batch_invariant=True)
    arguments = inputs((257,), dtype=bfloat16)
    assert np.array_equal(layer(*(array[0] for array in arguments)), layer(*arguments)[0])


def test_plan_and_call_follow_the_environment(layer, monkeypatch, capfd):
    plan = layer.plan(tokens=1, top_k=2)
    assert plan.path == "fused"
    assert plan.workspace_bytes > 0
    monkeypatch.setenv("SWITCHGLU_TRACE", "1")
    layer(*inputs((1,)))
    assert f"kernel={plan.kernel} ({plan.reason})" in capfd.readouterr().err

    monkeypatch.setenv("SWITCHGLU_FUSED", "0")
    assert layer.plan(tokens=1, top_k=2).path == "gather_qmm"
    layer(*inputs((1,)))
    assert "path=gather_qmm tokens=1" in capfd.readouterr().err


def test_plan_takes_types_in_any_spelling(layer):
    plans = {layer.plan(np.int64(9), 2, dtype) for dtype in ("float16", np.float16, np.dtype("f2"))}
    assert len(plans) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((-1, 2), "tokens is -1"),
        ((10**400, 2), "tokens is 1000"),
        ((1, 0), "top_k is 0"),
        ((1, 2**32 + 1), "top_k is 4294967297"),
        ((1, 2, float), "dtype is float64"),
    ],
)
def test_wrong_plan(layer, arguments, message):
    with pytest.raises(ValueError, match=message):
        layer.plan(*arguments)


def test_repr(layer):
    assert repr(layer) == (
        "SwitchGLU(num_experts=4, hidden_size=128, intermediate_size=64, activation='swiglu', "
        f"device='cpu', weight_bytes={layer.weight_bytes})"
    )


def test_import_is_light():
    code = "import sys, switchglu; print(*{'torch', 'typer', 'rich'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []


OLD_PYTORCH_PROGRAM = """
import sys, types
import numpy as np

torch = sys.modules["torch"] = types.ModuleType("torch")
sys.modules["torch.autograd.forward_ad"] = types.ModuleType("forward_ad")
torch.Tensor = type("Tensor", (), {})
torch.nn = types.SimpleNamespace(Parameter=torch.Tensor)
torch.compiler = types.SimpleNamespace(is_dynamo_compiling=lambda: False)
torch._C = torch.compile = torch.is_grad_enabled = None
for name in ("bfloat16", "float16", "float32", "int32", "int64", "uint8"):
    setattr(torch, name, name)

import switchglu

print(switchglu.swiglu(np.full(2, 100, np.float32))[0])
"""


def test_a_pytorch_without_the_newer_types_does_not_disturb_numpy():
    assert float(subprocess.check_output([sys.executable, "-c", OLD_PYTORCH_PROGRAM])) == 1e4
