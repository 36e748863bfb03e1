"""Gathered products and sorts, against MLX itself and against NumPy."""

import re

import numpy as np
import pytest
from ml_dtypes import bfloat16

import oracle
import samples
from switchglu import (
    dequantize,
    fused_gate_qmv_silu_mul,
    gather_qmm,
    gather_sort,
    quantize,
    scatter_unsort,
)

E, N, K = samples.EXPERTS, 13, 96
WEIGHTS = samples.projection("m", N, K)
PARTS = tuple(WEIGHTS.values())
MATRICES = oracle.dequantize(WEIGHTS, "m", K)


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


def ids(limit, *shape):
    return np.random.default_rng(shape).integers(limit, size=shape, dtype=np.uint32)


@pytest.fixture
def mx():
    return pytest.importorskip("mlx.core")


@pytest.mark.parametrize(
    ("x_shape", "w_batch", "lhs_shape", "rhs_shape"),
    [
        ((5, 1, 1, K), (4,), None, (5, 2)),
        ((7, 1, K), (4,), None, (7,)),
        ((3, K), (4,), None, (2,)),
        ((2, 3, 3, K), (2, 2), (4, 1), (5,)),
        ((6, 2, K), (4,), (3, 4), None),
        ((3, 1, 2, K), (2,), None, None),
        ((2, K), (), None, None),
        ((3, 1, K), (4,), None, (3, 1)),
    ],
)
@pytest.mark.parametrize(("mode", "group_size"), [("affine", 32), ("mxfp4", 32), ("nvfp4", 16)])
def test_means_what_mlx_means(mx, x_shape, w_batch, lhs_shape, rhs_shape, mode, group_size):
    x = normal(*x_shape)
    how = {"group_size": group_size, "bits": 4, "mode": mode}
    parts = mx.quantize(mx.array(normal(*w_batch, 16, K)), **how)
    indices = {
        name: ids(np.prod(batch), *shape)
        for name, shape, batch in [
            ("lhs_indices", lhs_shape, x_shape[:-2]),
            ("rhs_indices", rhs_shape, w_batch),
        ]
        if shape
    }
    theirs = mx.gather_qmm(
        mx.array(x), *parts, **how, **{n: mx.array(i) for n, i in indices.items()}
    )
    oracle.assert_close(gather_qmm(x, *map(np.array, parts), **how, **indices), np.array(theirs))


@pytest.mark.parametrize(
    ("mode", "bits"),
    [*(("affine", b) for b in (2, 3, 5, 6, 8)), ("mxfp4", 4), ("mxfp8", 8), ("nvfp4", 4)],
)
def test_mlx_reads_what_quantize_wrote(mx, mode, bits):
    parts = quantize(normal(3, 128), bits=bits, mode=mode)
    theirs = mx.dequantize(*map(mx.array, parts), bits=bits, mode=mode, dtype=mx.float32)
    ours = dequantize(*parts, bits=bits, mode=mode)
    np.testing.assert_allclose(ours, np.array(theirs), rtol=0, atol=2.0**-20)


@pytest.mark.parametrize("group_size", [32, 64, 128])
@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
def test_the_format_comes_from_the_shapes_unless_it_is_ambiguous(bits, group_size):
    x, up, parts = normal(1, 1, 128), normal(1, 1, 8), quantize(normal(2, 8, 128), group_size, bits)
    for product in (
        lambda **how: gather_qmm(x, *parts, rhs_indices=[1], **how),
        lambda **how: fused_gate_qmv_silu_mul(x, *parts, [1], up, **how),
    ):
        expected = product(bits=bits, group_size=group_size)
        np.testing.assert_array_equal(product(bits=bits), expected)
        np.testing.assert_array_equal(product(group_size=group_size), expected)
        if (bits, group_size) in [(2, 128), (8, 32)]:
            with pytest.raises(ValueError, match="ambiguous"):
                product()
        else:
            np.testing.assert_array_equal(product(), expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, bfloat16])
def test_sorted_or_not_fused_or_not(dtype):
    x, indices = normal(2, 5, 1, 1, K, dtype=dtype), ids(E, 2, 5, 3)
    x_up = normal(2, 5, 3, 1, N, dtype=dtype)
    gate = x.astype(float) @ MATRICES[indices].swapaxes(-1, -2)
    hidden = oracle.activate(gate, x_up.astype(float))
    oracle.assert_close(gather_qmm(x, *PARTS, rhs_indices=indices), gate)
    oracle.assert_close(fused_gate_qmv_silu_mul(x, *PARTS, indices, x_up), hidden)

    rows, experts, inv_order = gather_sort(x, indices)
    order = np.argsort(indices, axis=None, kind="stable")
    assert np.array_equal(experts, indices.flat[order])
    y = gather_qmm(rows, *PARTS, rhs_indices=experts, sorted_indices=True)
    oracle.assert_close(scatter_unsort(y, inv_order, indices.shape), gate)
    sorted_up = x_up.reshape(-1, 1, N)[order]
    for shaped_ids, up in [
        (experts, sorted_up),
        (experts[:, None], sorted_up),
        (experts[:, None], sorted_up[:, None]),
    ]:
        y = fused_gate_qmv_silu_mul(rows, *PARTS, shaped_ids, up)
        assert y.shape == up.shape
        oracle.assert_close(scatter_unsort(y, inv_order).reshape(hidden.shape), hidden)


def test_an_index_out_of_range_gives_zeros():
    y = gather_qmm(normal(2, 1, K), *PARTS, lhs_indices=[0, 2, 1, 1], rhs_indices=[1, 1, -1, E])
    assert y.any(axis=(1, 2)).tolist() == [True, False, False, False]
    assert scatter_unsort(np.ones((2, 1), np.float32), [1, 2, -1]).tolist() == [[1], [0], [0]]


def test_no_tokens():
    rows, experts, inv_order = gather_sort(normal(0, 1, 1, K), ids(E, 0, 2))
    y = gather_qmm(rows, *PARTS, rhs_indices=experts)
    assert scatter_unsort(y, inv_order, (0, 2)).shape == (0, 2, 1, N)


X, IDS, UP = normal(5, 1, 1, K), ids(E, 5, 2), normal(5, 2, 1, N)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gather_qmm(X, *PARTS, transpose=False), "transpose is False"),
        (lambda: gather_qmm(X[..., :80], *PARTS), "do not hold the 80 columns"),
        (
            lambda: gather_qmm(normal(1, 64), *quantize(normal(2, 128))),
            "ambiguous: w holds 128 columns with bits=4, but x has 64",
        ),
        (lambda: gather_qmm(X, *PARTS[:2]), "mode affine needs biases"),
        (lambda: gather_qmm(X, *PARTS, bits=8), "w has shape"),
        (lambda: gather_qmm(X, *PARTS, rhs_indices=IDS[:4]), "do not broadcast"),
        (lambda: gather_qmm(X, *PARTS, rhs_indices=[0.5]), "rhs_indices is float64"),
        (lambda: gather_qmm(X[0, 0, 0], *PARTS), "at least two dimensions"),
        (lambda: gather_qmm(X, None, None), "w is object"),
        (lambda: fused_gate_qmv_silu_mul(X[:, 0], *PARTS, IDS, UP), "x has shape [5, 1, 96]"),
        (lambda: fused_gate_qmv_silu_mul(X, *PARTS, IDS, UP[:, :1]), "x_up has shape"),
        (lambda: fused_gate_qmv_silu_mul(X, *PARTS, IDS, UP.astype("f2")), "x_up is float16"),
        (lambda: gather_sort(X, IDS[:4]), "a matrix for each of the 4 rows"),
        (lambda: scatter_unsort(X, [0, 1], (3,)), "shape is (3,)"),
    ],
)
def test_wrong_argument(call, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        call()
