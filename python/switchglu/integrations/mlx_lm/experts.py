"""The layer as a module of MLX."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import switch_layers

from ..._layers import Keywords, SwitchGLU
from ..layers import PARTS, PROJECTIONS, DeclinedError, PathWatch, warming_tokens
from . import eager, lazy

_LINEARS = (switch_layers.SwitchLinear, switch_layers.QuantizedSwitchLinear)
_SUFFIXES = {"weight", "scales", "biases", "bias", "global_scale"}


@dataclass
class _Store:
    """The weights that three projections have given up: packed, or else unpacked and unclaimed."""

    layer: SwitchGLU | None
    tensors: dict[str, Any] = field(default_factory=dict)

    def take(self, name: str) -> Any:
        if self.layer is not None:
            self.tensors, self.layer = self.layer._inner.unpack(None), None
        data, stored, shape = self.tensors.pop(name)
        # MLX has no float8, so it holds fp8's codes in words, like all others.
        held = mx.uint32 if stored.startswith("float8") else getattr(mx, stored)
        return mx.array(data.reshape(*shape[:-1], -1)).view(held)


class _PackedProjection(nn.Module):  # type: ignore[misc]
    """A projection of mlx-lm's whose weights are in a `_Store`.

    Whatever reads or writes them turns it back into the stock projection. So MLX's own code saves,
    loads, casts and quantizes them, and they are never held twice for long.
    """

    def _restore(self, key: str = "weight") -> None:
        if key not in PARTS:
            return
        self.__class__ = type(self).__bases__[1]
        store, name, dtypes = self.__dict__.pop("_packed")
        for suffix, dtype in dtypes.items():
            self[suffix] = store.take(f"{name}.{suffix}").astype(dtype)

    def items(self) -> Any:
        self._restore()
        return dict.items(self)

    def get(self, key: str, default: Any = None) -> Any:
        self._restore(key)
        return dict.get(self, key, default)

    def __contains__(self, key: str) -> bool:
        self._restore(key)
        return dict.__contains__(self, key)

    def __getitem__(self, key: str) -> Any:
        self._restore(key)
        return dict.__getitem__(self, key)

    def __setitem__(self, key: str, value: Any) -> None:
        self._restore(key)
        dict.__setitem__(self, key, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        self._restore()
        return self.__reduce_ex__(protocol)

    def children(self) -> dict[str, Any]:
        """A walk over the modules, as in `eval`, ends here and so unpacks nothing."""
        return {}


@functools.cache
def _packed_class(stock: type) -> type:
    return type(f"Packed{stock.__name__}", (_PackedProjection, stock), {})


class FusedSwitchGLU(nn.Module):  # type: ignore[misc]
    """Takes and returns what mlx-lm's `SwitchGLU` does.

    A call packs the projections' weights again if anything has unpacked or replaced them.
    """

    def __init__(self, projections: dict[str, Any], keywords: Keywords, watch: PathWatch) -> None:
        super().__init__()
        self._watch = watch
        self.__dict__["_keywords"] = keywords  # MLX would take a dict for a group of parameters.
        dict.update(self, projections)

    def take_over(self, module: Any) -> None:
        """Turns `module` into this one, so that no other reference keeps its weights alive.

        It changes only once the layer has run.
        """
        self._warm()
        self.train(module.training)
        dict.update(module, self)
        module.__class__ = type(self)
        vars(module).update(vars(self))

    def _warm(self) -> None:
        arrays = self.down_proj.values()
        dtype = next((a.dtype for a in arrays if a.dtype in (mx.float16, mx.float32)), mx.bfloat16)
        layer = self._pack()
        top_k = min(layer.num_experts, 8)  # The module does not know its router's.
        for tokens in warming_tokens(layer):
            x = mx.zeros((tokens, layer.hidden_size), dtype)
            indices = mx.arange(tokens * top_k).reshape(tokens, top_k) % layer.num_experts
            mx.eval(runner_for(layer.device).call(layer, x, indices, None))

    # The layer has no derivative, so its weights stay frozen whatever `unfreeze` does.
    _no_grad = property(lambda self: set(PROJECTIONS), lambda self, keys: None)

    @property
    def _layer(self) -> SwitchGLU | None:
        """The layer that holds all three projections' weights, if there is one."""
        stores = [vars(self[name]).get("_packed", [None])[0] for name in PROJECTIONS]
        is_whole = stores[0] is not None and all(store is stores[0] for store in stores)
        return stores[0].layer if is_whole else None

    def _pack(self) -> SwitchGLU:
        if (packed := self._layer) is not None:
            return packed
        # `set_dtype` also casts the scales that the layer takes only as float32.
        is_fp8 = getattr(self.down_proj, "mode", None) == "fp8"
        wide = "scales" if is_fp8 else "global_scale"
        arrays = {
            f"{name}.{suffix}": array.astype(mx.float32) if suffix == wide else array
            for name in PROJECTIONS
            for suffix, array in arrays_of(name, self[name]).items()
        }
        keywords = self._keywords | Keywords(mode="fp8" if is_fp8 else None)
        layer: SwitchGLU = runner_for(keywords["device"]).pack(arrays, keywords)
        del arrays
        store = _Store(layer)
        for name in PROJECTIONS:
            # Biases and global scales are small, so they stay as they are.
            projection = self[name]
            dtypes = {suffix: projection.pop(suffix).dtype for suffix in projection.keys() & PARTS}
            vars(projection)["_packed"] = store, name, dtypes
            projection.__class__ = _packed_class(projection.__class__)
        # MLX would keep the freed weights for arrays of their size.
        mx.clear_cache()
        return layer

    def __call__(self, x: Any, indices: Any) -> Any:
        return runner_for(self._keywords["device"]).call(self._pack(), x, indices, self._watch)

    def _extra_repr(self) -> str:
        return repr(self._layer) if self._layer else "unpacked"


def arrays_of(name: str, linear: Any) -> dict[str, Any]:
    """Returns a projection's parameters. It declines one that is not mlx-lm's as it comes."""
    arrays = dict(linear.items())
    home = getattr(type(linear).__call__, "__globals__", None)
    if not (
        isinstance(linear, _LINEARS) and home is vars(switch_layers) and {*arrays} <= _SUFFIXES
    ):
        raise DeclinedError(f"its {name} is a {type(linear).__name__}, not mlx-lm's as it comes")
    if any(array.dtype == mx.float64 for array in arrays.values()):
        raise DeclinedError(f"its {name} is float64: expected float32, float16 or bfloat16")
    return arrays


def runner_for(device: object) -> ModuleType:
    """Returns the module that packs and calls a layer on that device."""
    return eager if device == "cpu" else lazy
