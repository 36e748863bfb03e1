"""The expert layer."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from . import _core, _numpy
from ._arguments import dtype_name, whole
from ._arrays import AS_IT_IS, Library, View, library_of

Array = TypeVar("Array")

_TO_INDEX = dict.fromkeys(["int8", "int16", "uint8", "uint16"], "int32")
_TO_SCORE = dict.fromkeys(["float64", "int32", "int64"], "float32")


@dataclass(frozen=True)
class Plan:
    """What a call will do, and why."""

    path: Literal["fused", "gather_qmm"]
    kernel: str
    reason: str
    workspace_bytes: int


class SwitchGLU:
    """The routed experts of one Mixture-of-Experts layer, made by `load` or `from_weights`.

        y[t] = sum over j of scores[t, j] * down_e(activation(gate_e(x[t]), up_e(x[t]))),
        where e = indices[t, j]

    A layer is immutable, and any number of threads and streams may call it at once.
    """

    def __init__(self, layer: _core.Layer) -> None:
        if not isinstance(layer, _core.Layer):
            raise TypeError("make a layer with SwitchGLU.load or SwitchGLU.from_weights")
        self._layer = layer

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        prefix: str,
        *,
        group_size: int | None = None,
        bits: int | None = None,
        mode: str | None = None,
        activation: str | None = None,
        swiglu_alpha: float | None = None,
        swiglu_limit: float | None = None,
        device: object = "cpu",
        batch_invariant: bool = False,
    ) -> SwitchGLU:
        """Loads the layer named `prefix` from a checkpoint folder or one .safetensors file.

        The keywords are those of `from_weights`. What they leave as None comes from config.json
        or the file's metadata, or else from the tensors' shapes.
        """
        options = _load_options(
            group_size, bits, mode, activation, swiglu_alpha, swiglu_limit, device, batch_invariant
        )
        return cls(_core.Layer.load(os.fsencode(path), _text("prefix", prefix), options))

    @classmethod
    def from_weights(
        cls,
        weights: Mapping[str, Any],
        prefix: str,
        *,
        group_size: int | None = None,
        bits: int | None = None,
        mode: str | None = None,
        activation: str | None = None,
        swiglu_alpha: float | None = None,
        swiglu_limit: float | None = None,
        device: object = "cpu",
        batch_invariant: bool = False,
    ) -> SwitchGLU:
        """Builds the layer named `prefix` from NumPy arrays or PyTorch tensors on any device.

        Args:
            weights: Tensors under their checkpoint names. The layer keeps its own repacked copy.
            prefix: What comes before ".gate_proj.weight" or ".0.gate_proj.weight".
            group_size: Must agree with the shapes, which give it if it is None.
            bits: Must be valid for the mode, but the shapes have the last word.
            mode: "affine", "mxfp4", "mxfp8", "nvfp4" or "none"; inferred if None.
            activation: "swiglu" (if None), "geglu", "clipped_swiglu" or "clamped_swiglu".
            swiglu_alpha: For clipped SwiGLU only; 1.702 if None.
            swiglu_limit: For clipped and clamped SwiGLU only; 7 and 10 if None.
            device: "cpu", "cuda", "cuda:N" or a `torch.device`.
            batch_invariant: Makes a token's bits independent of the other tokens and their number.
        """
        options = _load_options(
            group_size, bits, mode, activation, swiglu_alpha, swiglu_limit, device, batch_invariant
        )
        prefix = _text("prefix", prefix)
        ranks = {name: getattr(value, "ndim", 0) for name, value in weights.items()}
        views = {
            name: _host_view(name, weights[name]) for name in _core.layer_tensors(ranks, prefix)
        }
        return cls(_core.Layer.from_weights(views, prefix, options))

    def __call__(self, x: Array, indices: Any, scores: Any = None) -> Array:
        """Runs the layer. CUDA tensors are computed on the current stream, without waiting.

        Args:
            x: [..., H] of float32, float16 or bfloat16, on the layer's device.
            indices: [..., k] of integers. An id outside [0, E) contributes zero.
            scores: [..., k], the weight of each chosen expert.

        Returns:
            An array of `x`'s kind and type: [..., H] with scores, and [..., k, H] without.
        """
        library = library_of(x)
        x_view = library.view("x", x, AS_IT_IS)
        indices_view = _view_beside(library, x_view, "indices", indices, _TO_INDEX)
        scores_view = None
        if scores is not None:
            scores_view = _view_beside(library, x_view, "scores", scores, _TO_SCORE)

        shape, scratch_bytes = self._layer.sizes(x_view, indices_view, scores is not None)
        y_view = library.empty(x_view, shape)
        scratch = library.scratch(x_view, scratch_bytes)
        self._layer.forward(
            x_view, indices_view, scores_view, y_view, scratch, library.stream(x_view)
        )
        y: Array = y_view[-1]
        return y

    def plan(self, tokens: int, top_k: int, dtype: Any = "float32") -> Plan:
        """What a call would do now. `dtype` is `x`'s: a name, or a NumPy or PyTorch type."""
        tokens, top_k = whole("tokens", tokens, width=64), whole("top_k", top_k)
        return Plan(**self._layer.plan(tokens, top_k, dtype_name(dtype)))

    @property
    def num_experts(self) -> int:
        """E."""
        return self._layer.num_experts

    @property
    def hidden_size(self) -> int:
        """H, the length of a token's input and output."""
        return self._layer.hidden_size

    @property
    def intermediate_size(self) -> int:
        """An expert's width, between its projections."""
        return self._layer.intermediate_size

    @property
    def activation(self) -> str:
        """One of "swiglu", "geglu", "clipped_swiglu" and "clamped_swiglu"."""
        return self._layer.activation

    @property
    def swiglu_alpha(self) -> float | None:
        """None unless the activation is clipped SwiGLU."""
        return self._layer.swiglu_alpha if self.activation == "clipped_swiglu" else None

    @property
    def swiglu_limit(self) -> float | None:
        """None unless the activation is clipped or clamped SwiGLU."""
        has_limit = self.activation in ("clipped_swiglu", "clamped_swiglu")
        return self._layer.swiglu_limit if has_limit else None

    @property
    def device(self) -> str:
        """Either "cpu" or "cuda:N"."""
        return self._layer.device

    @property
    def weight_bytes(self) -> int:
        """The size of the repacked weights."""
        return self._layer.weight_bytes

    def __repr__(self) -> str:
        return (
            f"SwitchGLU(num_experts={self.num_experts}, hidden_size={self.hidden_size}, "
            f"intermediate_size={self.intermediate_size}, activation={self.activation!r}, "
            f"device={self.device!r}, weight_bytes={self.weight_bytes})"
        )


def _host_view(name: str, value: object) -> View:
    library = library_of(value)
    return library.view(name, library.to_host(value), AS_IT_IS)


def _view_beside(
    library: Library, like: View, name: str, value: object, conversions: Mapping[str, str]
) -> View:
    """A list or NumPy array follows `x` to its device. A tensor stays, lest a copy go unnoticed."""
    own = library_of(value)
    view = own.view(name, value, conversions)
    return library.beside(like, view) if own is _numpy else view


def _text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{name} is {value!r}: expected a string")
    return value


def _load_options(
    group_size: int | None,
    bits: int | None,
    mode: str | None,
    activation: str | None,
    swiglu_alpha: float | None,
    swiglu_limit: float | None,
    device: object,
    batch_invariant: bool,
) -> _core.LoadOptions:
    return _core.LoadOptions(
        device=str(device),
        mode=None if mode is None else str(mode),
        group_size=None if group_size is None else whole("group_size", group_size),
        bits=None if bits is None else whole("bits", bits),
        activation=None if activation is None else str(activation),
        swiglu_alpha=None if swiglu_alpha is None else float(swiglu_alpha),
        swiglu_limit=None if swiglu_limit is None else float(swiglu_limit),
        batch_invariant=bool(batch_invariant),
    )
