"""Runs the layer as a lazy primitive, on MLX's own arrays and stream. GPUs take this way."""

from __future__ import annotations

from typing import Any

import mlx.core as mx

from ..._layers import Keywords, SwitchGLU, load_options
from ..layers import PathWatch
from . import extension


def pack(arrays: dict[str, Any], keywords: Keywords) -> SwitchGLU:
    """Packs the weights where they are, into memory that MLX accounts for."""
    arrays = {name: mx.contiguous(array) for name, array in arrays.items()}
    mx.eval(arrays)
    mx.synchronize()
    return SwitchGLU(extension.load().pack(arrays, load_options(**keywords)))


def call(layer: SwitchGLU, x: Any, indices: Any, watch: PathWatch | None) -> Any:
    if getattr(indices, "itemsize", 4) < 4 and mx.issubdtype(indices.dtype, mx.integer):
        indices = indices.astype(mx.int32)
    y = mx.array(x)  # The extension points this handle at the result.
    if not extension.load().defer(layer._inner, x, indices, y) and watch:
        watch.check(layer, indices.shape, str(x.dtype).removeprefix("mlx.core."))
    return y
