"""Between floating-point weights and MLX's quantized layout."""

from __future__ import annotations

from typing import Any, TypeVar

from . import _core
from ._arguments import dtype_name, whole
from ._arrays import AS_IT_IS, library_of

Array = TypeVar("Array")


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
        w: [..., K] of float32, float16 or bfloat16, finite and in host memory.
        group_size: The mode's own if None, which for affine is 64.
        bits: The mode's own if None, which for affine is 4.
        mode: "affine", "mxfp4", "mxfp8" or "nvfp4".
        global_scale: For nvfp4, the largest magnitude that a weight may have; 2688 if None.

    Returns:
        The codes and the scales, and for affine the biases, of `w`'s kind.
    """
    how = _quantization(group_size, bits, mode, global_scale)
    library = library_of(w)
    view = library.view("w", w, AS_IT_IS)
    parts = [library.empty(view, shape, dtype) for shape, dtype in how.layout(view)]
    how.quantize(view, parts)
    return tuple(part[-1] for part in parts)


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
    """The weights that `quantize`'s results stand for, given the same settings, as `dtype`."""
    how = _quantization(group_size, bits, mode, global_scale)
    name = dtype_name(dtype)
    if name not in ("float32", "float16", "bfloat16"):
        raise ValueError(f"dtype is {name}: expected float32, float16 or bfloat16")
    given = {"w_q": w_q, "scales": scales} | ({} if biases is None else {"biases": biases})
    parts = [library_of(value).view(part, value, AS_IT_IS) for part, value in given.items()]
    view = library_of(w_q).empty(parts[0], how.dequantized_shape(parts), name)
    how.dequantize(parts, view)
    w: Array = view[-1]
    return w


def _quantization(
    group_size: int | None, bits: int | None, mode: str, global_scale: float | None
) -> _core.Quantization:
    return _core.Quantization(
        mode=str(mode),
        group_size=None if group_size is None else whole("group_size", group_size),
        bits=None if bits is None else whole("bits", bits),
        global_scale=None if global_scale is None else float(global_scale),
    )
