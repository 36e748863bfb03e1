"""Between floating-point weights and MLX's quantized layout."""

from __future__ import annotations

from typing import Any, NamedTuple, TypeVar

from . import _core
from ._arguments import dtype_name, quantization
from ._dispatch import call

Array = TypeVar("Array")


class Format(NamedTuple):
    """`quantize`'s arguments, in their order."""

    group_size: int
    bits: int
    mode: str = "affine"

    @classmethod
    def settle(cls, group_size: int | None, bits: int | None, mode: str) -> Format:
        """With the mode's own for what is None."""
        group_size, bits, mode, _ = quantization(group_size, bits, mode, None)
        return cls(*_core.settle_format(group_size, bits, mode)[:2], mode)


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
    how = quantization(group_size, bits, mode, global_scale)
    name = dtype_name(dtype)
    if name not in ("float32", "float16", "bfloat16"):
        raise ValueError(f"dtype is {name}: expected float32, float16 or bfloat16")
    w: Array = call("dequantize", w_q, scales, biases, *how, name)
    return w
