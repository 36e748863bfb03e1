"""The operators on plain arrays: gated activations, routing, MLX's gather operators, quantizing."""

from __future__ import annotations

import copy
import math
import sys
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, TypeVar

import numpy as np

from . import _core, _dispatch
from ._arguments import dtype_name, quantization, to_int

Array = TypeVar("Array")


def swiglu(gate_up: Array, *, interleaved: bool = False) -> Array:
    """silu(gate) * up, computed in float32.

    Args:
        gate_up: [..., 2K] of float32, float16 or bfloat16: gate, then up.
        interleaved: Whether gate and up alternate instead.

    Returns:
        [..., K], of `gate_up`'s kind and type. A tensor that requires grad gets a fused backward.
    """
    return _apply(gate_up, "swiglu", 1.0, 1.0, interleaved)


def geglu(gate_up: Array, *, interleaved: bool = False) -> Array:
    """gelu(gate) * up, in the tanh approximation. See `swiglu`."""
    return _apply(gate_up, "geglu", 1.0, 1.0, interleaved)


def clipped_swiglu(
    gate_up: Array,
    swiglu_alpha: float = 1.702,
    swiglu_limit: float = 7.0,
    *,
    interleaved: bool = False,
) -> Array:
    """gpt-oss's g * sigmoid(alpha * g) * (clamp(up, ±limit) + 1), where g = min(gate, limit).

    See `swiglu`.
    """
    return _apply(gate_up, "clipped_swiglu", swiglu_alpha, swiglu_limit, interleaved)


def clamped_swiglu(
    gate_up: Array, swiglu_limit: float = 10.0, *, interleaved: bool = False
) -> Array:
    """DeepSeek-V4's silu(min(gate, limit)) * clamp(up, ±limit). See `swiglu`."""
    return _apply(gate_up, "clamped_swiglu", 1.0, swiglu_limit, interleaved)


def _apply(gate_up: Array, activation: str, alpha: float, limit: float, interleaved: bool) -> Array:
    y: Array = call(
        "gated_activation", gate_up, activation, float(alpha), float(limit), bool(interleaved)
    )
    return y


RuleFields = tuple[int, str, bool, int, int, float]


@dataclass(frozen=True)
class RoutingRule:
    """How a token's logits become its experts and their scores.

    Attributes:
        top_k: How many experts a token goes to.
        scoring: The function that makes scores of logits.
        normalize: Divides the chosen scores by their sum. Softmax is then the same as one over the
            top k alone.
        groups: The experts form so many equal runs. One is as good as its best expert under
            softmax, and otherwise as the sum of its best two.
        top_groups: Experts are chosen from so many of the best groups.
        scale: Multiplies the scores last.
    """

    top_k: int
    _: KW_ONLY
    scoring: Literal["softmax", "sigmoid", "sqrt_softplus"] = "softmax"
    normalize: bool = True
    groups: int = 1
    top_groups: int = 1
    scale: float = 1.0


def route(logits: Array, rule: RoutingRule, bias: Any = None) -> tuple[Array, Array]:
    """Chooses experts in one kernel.

    The same logits give the same ids on every device: of equals the lower id wins, and NaN beats
    any number.

    Args:
        logits: [..., E] of float32, float16 or bfloat16.
        bias: [E], added to the scores only to choose. Not for softmax.

    Returns:
        Indices of int32 and scores of float32, both [..., top_k] with the best first.
    """
    indices, scores = call("route", logits, bias, *fields_of(rule))
    return indices, scores


def fields_of(rule: RoutingRule) -> RuleFields:
    if not isinstance(rule, RoutingRule):
        raise ValueError(f"rule is {rule!r}: expected a RoutingRule")
    return (
        to_int("top_k", rule.top_k),
        str(rule.scoring),
        bool(rule.normalize),
        to_int("groups", rule.groups),
        to_int("top_groups", rule.top_groups),
        float(rule.scale),
    )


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
    form = quantization(group_size, bits, mode, global_scale)
    y: Array = call("gather_qmm", x, w, scales, biases, lhs_indices, rhs_indices, *form)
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
    form = quantization(group_size, bits, mode, global_scale)
    y: Array = call("fused_gate_qmv_silu_mul", x, gate_w, gate_s, gate_b, indices, x_up, *form)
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


def quantize(
    w: Array,
    group_size: int | None = None,
    bits: int | None = None,
    mode: str = "affine",
    *,
    global_scale: float | None = None,
) -> tuple[Array, ...]:
    """Quantizes the last dimension in groups, as `mlx.core.quantize` lays it out.

    Args:
        w: [..., K] of float32, float16 or bfloat16, and finite.
        group_size: The mode's own if None, which for affine is 64.
        bits: The mode's own if None, which for affine is 4.
        mode: "affine", "mxfp4", "mxfp8", "nvfp4" or "fp8".
        global_scale: For nvfp4, the largest magnitude that a weight may have; 2688 if None.

    Returns:
        The codes and the scales, and for affine the biases, of `w`'s kind.
    """
    return tuple(call("quantize", w, *quantization(group_size, bits, mode, global_scale)))


def dequantize(
    w_q: Array,
    scales: Array,
    biases: Array | None = None,
    group_size: int | None = None,
    bits: int | None = None,
    mode: str = "affine",
    *,
    global_scale: float | None = None,
    dtype: Any = "float32",
) -> Array:
    """The weights that `quantize`'s results stand for, given the same settings, as `dtype`.

    A `group_size` or `bits` of None comes from the shapes. Those tell only the product of the two,
    so affine weights usually need one of them: shapes that fit several formats are refused.
    """
    form = quantization(group_size, bits, mode, global_scale)
    name = dtype_name(dtype)
    if name not in ("float32", "float16", "bfloat16"):
        raise ValueError(f"dtype is {name}: expected float32, float16 or bfloat16")
    w: Array = call("dequantize", w_q, scales, biases, *form, name)
    return w


def call(name: str, *arguments: Any) -> Any:
    """Runs the operator `name`, which takes the same arguments in `_core` and `torch.ops`."""
    torch: Any = sys.modules.get("torch")
    if torch is not None and torch.compiler.is_dynamo_compiling():
        is_watched = isinstance(arguments[0], torch.Tensor)
    else:
        is_watched = _core.is_watched(arguments)
    if not is_watched:
        return _dispatch.run(name, *arguments)
    from . import _torch_ops  # noqa: F401

    for value in arguments if torch.autograd.forward_ad._current_level >= 0 else ():
        is_tensor = isinstance(value, torch.Tensor)
        if is_tensor and torch.autograd.forward_ad.unpack_dual(value).tangent is not None:
            raise RuntimeError(f"switchglu.{name} has no forward-mode derivative")
    device = arguments[0].device
    tensors = [
        torch.as_tensor(copy.copy(value), device=device)
        if isinstance(value, (list, tuple, np.ndarray))
        else value
        for value in arguments
    ]
    return getattr(torch.ops.switchglu, name).default(*tensors)
