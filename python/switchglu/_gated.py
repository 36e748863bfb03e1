"""The gated activations as operators of their own."""

from __future__ import annotations

from typing import TypeVar

from ._dispatch import call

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
