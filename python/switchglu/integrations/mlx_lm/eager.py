"""Runs the layer at once, through NumPy. The CPU takes this way, since it needs no compiler."""

from __future__ import annotations

from typing import Any, NoReturn

import ml_dtypes
import mlx.core as mx
import numpy as np

from ..._layers import Keywords, SwitchGLU
from ..layers import PathWatch


def pack(arrays: dict[str, Any], keywords: Keywords) -> SwitchGLU:
    views = {name: to_numpy(array) for name, array in arrays.items()}
    return SwitchGLU.from_weights(views, "", **keywords)


def call(layer: SwitchGLU, x: Any, indices: Any, watch: PathWatch | None) -> Any:
    def compute(x: Any, indices: Any) -> Any:
        mx.eval(x, indices)
        rows = to_numpy(x)
        y = layer(rows, to_numpy(indices))
        if watch:
            watch.check(layer, indices.shape, rows.dtype)
        return from_numpy(y).astype(x.dtype)

    # To MLX the result is a constant, whose derivative would silently be zero.
    function = mx.custom_function(compute)
    function.vjp(_refuse_derivative)
    function.jvp(_refuse_derivative)
    return function(x, indices)


def to_numpy(array: Any) -> Any:
    """Returns a view of the array, without a copy."""
    if array.dtype == mx.bfloat16:
        return np.asarray(array.view(mx.uint16)).view(ml_dtypes.bfloat16)
    return np.asarray(array)


def from_numpy(array: Any) -> Any:
    if array.dtype.name == "bfloat16":
        return mx.array(array.view(np.uint16)).view(mx.bfloat16)
    return mx.array(array)


def _refuse_derivative(*_: Any) -> NoReturn:
    raise RuntimeError("switchglu's layer has no derivative: train the model before patching it")
