"""The layer as a module of MLX."""

from __future__ import annotations

import functools
import importlib
from typing import Any, NoReturn

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from .._layer import SwitchGLU
from .._loaded import Keywords
from .layers import PARTS, PathWatch


class FusedSwitchGLU(nn.Module):  # type: ignore[misc]
    """Takes and returns what mlx-lm's `SwitchGLU` does, but computes at once.

    The weights are either packed in the layer, or MLX arrays in the three projections. Whatever
    reads or writes the parameters unpacks them, and the next call packs them again. So MLX's own
    code saves, loads and casts them, and they are never held twice for long.
    """

    def __init__(self, arrays: dict[str, Any], keywords: Keywords, watch: PathWatch) -> None:
        """`arrays` are the parameters, under names such as "gate_proj.weight"."""
        super().__init__()
        self._layer: SwitchGLU | None = None
        self._watch = watch
        self.is_quantized = any(name.endswith(".scales") for name in arrays)
        # As plain attributes, since MLX would take a dict for a group of parameters.
        self.__dict__.update(_keywords=keywords, _dtypes={})
        for name, array in arrays.items():
            projection, suffix = name.split(".")
            self.setdefault(projection, nn.Module())[suffix] = array

    def take_over(self, module: Any) -> None:
        """Turns `module` into this one, so that no other reference keeps its weights alive.

        It changes only once the layer has run.
        """
        layer = self._pack()
        layer(np.zeros((1, layer.hidden_size), np.float32), [[0]])
        self.train(module.training)
        dict.update(module, super().items())
        module.__class__ = type(self)
        vars(module).update(vars(self))

    def _pack(self) -> SwitchGLU:
        if self._layer is None:
            self._layer = SwitchGLU.from_weights(self._as_numpy(), "", **self._keywords)
            # Biases and global scales are small, so they stay as they are.
            for projection, parts in super().items():
                for suffix in parts.keys() & PARTS:
                    self._dtypes[projection, suffix] = parts.pop(suffix).dtype
            # MLX would keep the freed weights for arrays of their size.
            mx.clear_cache()
        return self._layer

    def _as_numpy(self) -> dict[str, Any]:
        """`set_dtype` also casts the scales that the layer takes only as float32."""
        wide = "scales" if self._keywords.get("mode") == "fp8" else "global_scale"
        return {
            f"{projection}.{suffix}": to_numpy(a.astype(mx.float32) if suffix == wide else a)
            for projection, parts in super().items()
            for suffix, a in parts.items()
        }

    def _unpack(self) -> None:
        if self._layer is None:
            return
        unpacked = self._layer._inner.unpack(None)
        for (projection, suffix), dtype in self._dtypes.items():
            data, stored, shape = unpacked.pop(f"{projection}.{suffix}")
            # MLX has no float8, so it holds fp8's codes in words, like all others.
            held = mx.uint32 if stored.startswith("float8") else getattr(mx, stored)
            array = mx.array(data.reshape(*shape[:-1], -1)).view(held)
            super().__getitem__(projection)[suffix] = array.astype(dtype)
        self._layer = None
        self._dtypes.clear()
        # The layer has no derivative, so its weights must not count as trainable.
        for parts in self.values():
            parts.freeze()

    def items(self) -> Any:
        """`parameters` and `apply` read a module through this."""
        self._unpack()
        return super().items()

    def __getitem__(self, key: str) -> Any:
        """`update` and `load_weights` reach a projection through this."""
        self._unpack()
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        """An attribute such as `gate_proj` is looked up through this."""
        return self[key] if key in self else default  # noqa: SIM401

    def __getstate__(self) -> dict[str, Any]:
        self._unpack()
        return self.__dict__

    def children(self) -> dict[str, Any]:
        """A walk over the modules, as in `eval`, ends here and so unpacks nothing."""
        return {}

    def __call__(self, x: Any, indices: Any) -> Any:
        layer = self._pack()

        def compute(x: Any, indices: Any) -> Any:
            mx.eval(x, indices)
            rows = to_numpy(x)
            y = layer(rows, to_numpy(indices))
            self._watch.check(layer, indices.shape, rows.dtype)
            return from_numpy(y).astype(x.dtype)

        # To MLX the result is a constant, whose derivative would silently be zero.
        function = mx.custom_function(compute)
        function.vjp(_refuse_derivative)
        function.jvp(_refuse_derivative)
        return function(x, indices)

    def _extra_repr(self) -> str:
        return repr(self._layer) if self._layer else "unpacked"


def to_numpy(array: Any) -> Any:
    """Without a copy, but for bfloat16 where NumPy lacks it: that becomes float32."""
    if array.dtype != mx.bfloat16:
        return np.asarray(array)
    if (bfloat16 := _bfloat16()) is None:
        return np.asarray(array.astype(mx.float32))
    return np.asarray(array.view(mx.uint16)).view(bfloat16)


def from_numpy(array: Any) -> Any:
    if array.dtype.name == "bfloat16":
        return mx.array(array.view(np.uint16)).view(mx.bfloat16)
    return mx.array(array)


@functools.cache
def _bfloat16() -> Any:
    try:
        return importlib.import_module("ml_dtypes").bfloat16
    except ImportError:
        return None


def _refuse_derivative(*_: Any) -> NoReturn:
    raise RuntimeError("switchglu's layer has no derivative: train the model before patching it")
