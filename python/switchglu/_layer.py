"""The expert layer."""

from __future__ import annotations

import os
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from . import _core
from ._arguments import dtype_name, text, whole
from ._loaded import Keywords, Loaded, Plan, on_host

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

Array = TypeVar("Array")


class SwitchGLU(Loaded[_core.Layer]):
    """The routed experts of one Mixture-of-Experts layer, made by `load` or `from_weights`.

        y[t] = sum over j of scores[t, j] * down_e(activation(gate_e(x[t]), up_e(x[t]))),
        where e = indices[t, j]

    A layer is immutable, and any number of threads and streams may call it at once.
    """

    _SHOWN = ("intermediate_size", "activation")

    @classmethod
    def load(cls, path: str | os.PathLike[str], prefix: str, **keywords: Unpack[Keywords]) -> Self:
        """Loads the layer named `prefix` from a checkpoint folder or one .safetensors file.

        The keywords are those of `from_weights`. What they leave as None comes from config.json
        or the file's metadata, or else from the tensors' shapes.
        """
        build = partial(_core.Layer.load, os.fsencode(path), text("prefix", prefix))
        return cls._make(build, keywords)

    @classmethod
    def from_weights(
        cls, weights: Mapping[str, Any], prefix: str, **keywords: Unpack[Keywords]
    ) -> Self:
        """Builds the layer named `prefix` from NumPy arrays or PyTorch tensors on any device.

        Args:
            weights: Tensors under their checkpoint names. The layer keeps its own repacked copy.
            prefix: What comes before ".gate_proj.weight" or ".0.gate_proj.weight".

        The first three keywords describe the weights, and do not quantize them.

        Keyword Args:
            group_size: Must agree with the shapes, which give it if it is None.
            bits: Must be valid for the mode, but the shapes have the last word.
            mode: "affine", "mxfp4", "mxfp8", "nvfp4", "fp8" or "none"; inferred if None.
            activation: "swiglu" (if None), "geglu", "clipped_swiglu" or "clamped_swiglu".
            swiglu_alpha: For clipped SwiGLU only; 1.702 if None.
            swiglu_limit: For clipped and clamped SwiGLU only; 7 and 10 if None.
            device: "cpu" (the default), "cuda", "cuda:N" or a `torch.device`.
            batch_invariant: Makes a token's bits independent of the other tokens and their number.
            experts: Loads only this range, and reads no others' bytes. They are numbered from 0.
        """
        ranks = {name: getattr(value, "ndim", 0) for name, value in weights.items()}
        arrays = on_host(weights, _core.layer_tensors(ranks, text("prefix", prefix)))
        return cls._make(partial(_core.Layer.from_weights, arrays, prefix), keywords)

    def __call__(self, x: Array, indices: Any, scores: Any = None) -> Array:
        """Runs the layer. CUDA tensors are computed on the current stream, without waiting.

        Args:
            x: [..., H] of float32, float16 or bfloat16, on the layer's device.
            indices: [..., k] of integers. An id outside [0, E) contributes zero.
            scores: [..., k], the weight of each chosen expert.

        Returns:
            An array of `x`'s kind and type: [..., H] with scores, and [..., k, H] without.
        """
        y: Array = self._inner.forward(x, indices, scores)
        return y

    def plan(self, tokens: int, top_k: int, dtype: Any = "float32") -> Plan:
        """What a call would do now. `dtype` is `x`'s: a name, or a NumPy or PyTorch type."""
        tokens, top_k = whole("tokens", tokens, width=64), whole("top_k", top_k)
        return Plan(**self._inner.plan(tokens, top_k, dtype_name(dtype)))

    @property
    def intermediate_size(self) -> int:
        """An expert's width, between its projections."""
        return int(self._facts["intermediate_size"])
