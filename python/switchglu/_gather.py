"""Gathered products on weights in MLX's layout, and the sorts that go with them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeVar

from ._arguments import quantization
from ._dispatch import call

Array = TypeVar("Array")


def gather_qmm(
    x: Array,
    w: Any,
    scales: Any,
    biases: Any = None,
    lhs_indices: Any = None,
    rhs_indices: Any = None,
    transpose: bool = True,
    group_size: int | None = None,
    bits: int | None = None,
    mode: str = "affine",
    *,
    sorted_indices: bool = False,
    global_scale: float | None = None,
) -> Array:
    """x[lhs_indices] @ dequantize(w)[rhs_indices].T, as `mlx.core.gather_qmm` means it.

    Args:
        x: [..., M, K] of float32, float16 or bfloat16.
        w: [..., N, K * bits / 32], with `scales` and `biases` as `quantize` returns them.
        lhs_indices: Count x's matrices along all its leading dimensions; those dimensions if None.
        rhs_indices: The same for w. The two broadcast. An index out of range gives zeros.
        transpose: Must be True.
        group_size: From the shapes if None.
        bits: From the shapes if None. Shapes that 4 bits in groups of 64 would also fit, with
            another width of x, need `bits` or `group_size`.
        sorted_indices: MLX's hint. It changes nothing here, so a wrong one does no harm.

    Returns:
        [*broadcast indices, M, N], of `x`'s kind and type.
    """
    if not transpose:
        raise ValueError("transpose is False: expected True, for weights of shape [..., N, K]")
    how = quantization(group_size, bits, mode, global_scale)
    y: Array = call("gather_qmm", x, w, scales, biases, lhs_indices, rhs_indices, *how)
    return y


def fused_gate_qmv_silu_mul(
    x: Array,
    gate_w: Any,
    gate_s: Any,
    gate_b: Any,
    indices: Any,
    x_up: Array,
    group_size: int | None = None,
    bits: int | None = None,
    mode: str = "affine",
    *,
    global_scale: float | None = None,
) -> Array:
    """silu(gather_qmm(x, gate, rhs_indices=indices)) * x_up, with nothing rounded in between.

    Args:
        x: [..., 1, 1, K], or as `gather_sort` leaves it, [M, 1, K].
        gate_w: [E, N, K * bits / 32], with its scales `gate_s` and its biases `gate_b` or None.
        indices: [..., T], or if sorted [M] or [M, 1].
        x_up: [..., T, 1, N], or if sorted [M, 1, N] or [M, 1, 1, N], of `x`'s type.

    Returns:
        An array like `x_up`.
    """
    how = quantization(group_size, bits, mode, global_scale)
    y: Array = call("fused_gate_qmv_silu_mul", x, gate_w, gate_s, gate_b, indices, x_up, *how)
    return y


def gather_sort(x: Array, indices: Any) -> tuple[Array, Array, Array]:
    """Orders the n (token, expert) pairs by expert, keeping the order of those that share one.

    Args:
        x: [..., M, K], a matrix for each token. The usual shape is [..., 1, 1, K].
        indices: [..., k] of integers.

    Returns:
        Each pair's matrix [n, M, K], its expert [n], and `inv_order` [n]: where each pair went.
    """
    rows, ids, inv_order = call("gather_sort", x, indices)
    return rows, ids, inv_order


def scatter_unsort(x: Array, inv_order: Any, shape: Sequence[int] | None = None) -> Array:
    """x[inv_order], which undoes `gather_sort`. With `shape`, that replaces the first dimension."""
    y = call("scatter_unsort", x, inv_order)
    if shape is not None:
        if y.ndim == 0 or (-1 not in shape and math.prod(shape) != y.shape[0]):
            raise ValueError(f"shape is {tuple(shape)}, but the unsorted x has {tuple(y.shape)}")
        y = y.reshape((*shape, *y.shape[1:]))
    unsorted: Array = y
    return unsorted
