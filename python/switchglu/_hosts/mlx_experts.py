"""The layer as a module of MLX."""

from __future__ import annotations

import functools
import importlib
from typing import Any, NoReturn

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from .._layer import SwitchGLU
from .layers import PathWatch


class FusedSwitchGLU(nn.Module):  # type: ignore[misc]
    """Takes and returns what mlx-lm's `SwitchGLU` does, but computes at once."""

    @classmethod
    def take_over(cls, module: Any, layer: SwitchGLU, watch: PathWatch) -> None:
        """Turns `module` into one of these, so that no other reference keeps its weights alive."""
        module.clear()
        module.__class__ = cls
        module.switchglu, module.switchglu_watch = layer, watch
        # MLX has no hook on saving, but it refuses float64: no file is written without experts.
        module.switchglu_cannot_be_saved = mx.zeros((1,), mx.float64)

    def __call__(self, x: Any, indices: Any) -> Any:
        def compute(x: Any, indices: Any) -> Any:
            mx.eval(x, indices)
            rows = to_numpy(x)
            y = self.switchglu(rows, to_numpy(indices))
            self.switchglu_watch.check(self.switchglu, indices.shape, rows.dtype)
            if y.dtype.name == "bfloat16":
                return mx.array(y.view(np.uint16)).view(mx.bfloat16)
            return mx.array(y).astype(x.dtype)

        # To MLX the result is a constant, whose derivative would silently be zero.
        function = mx.custom_function(compute)
        function.vjp(_refuse_derivative)
        function.jvp(_refuse_derivative)
        return function(x, indices)

    def _extra_repr(self) -> str:
        return repr(self.switchglu)


def to_numpy(array: Any) -> Any:
    """Without a copy, but for bfloat16 where NumPy lacks it: that becomes float32."""
    if array.dtype != mx.bfloat16:
        return np.asarray(array)
    if (bfloat16 := _bfloat16()) is None:
        return np.asarray(array.astype(mx.float32))
    return np.asarray(array.view(mx.uint16)).view(bfloat16)


@functools.cache
def _bfloat16() -> Any:
    try:
        return importlib.import_module("ml_dtypes").bfloat16
    except ImportError:
        return None


def _refuse_derivative(*_: Any) -> NoReturn:
    raise RuntimeError("switchglu's layer has no derivative: train the model before patching it")
