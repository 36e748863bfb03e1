"""From a host's weights and activation to a layer."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from .. import _core, _gated
from .._arrays import library_of
from .._layer import SwitchGLU
from .._loaded import Keywords
from .._quantize import Format, quantize

PREFIX = "experts"
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


class DeclinedError(ValueError):
    """Says why a module has to stay as it is."""


def check_format(
    form: Format, hidden: int, width: int, top_k: int = 1, device: str = "cpu"
) -> None:
    how = (form.mode, form.bits, form.group_size, "float32")
    try:
        spec = _core.make_spec(1, hidden, width, False, "swiglu", *how)
        spec.plan(1, top_k, "float32", device)
    except ValueError as error:
        raise DeclinedError(str(error)) from error


def store(form: Format, projection: str, matrices: Iterable[Any], biases: Any) -> dict[str, Any]:
    """A projection's quantized tensors in host memory, under `PREFIX`.

    A matrix at a time, so that no copy of the whole projection is ever made.
    """
    tensors = {}
    for expert, matrix in enumerate(matrices):
        # Without a global scale, those of nvfp4's groups would underflow.
        top = (float(abs(matrix).max()) or 1.0) if form.mode == "nvfp4" else None
        stored = quantize(matrix, *form, global_scale=top)
        parts = dict(zip(("weight", "scales", "biases"), stored, strict=False))
        if top is not None:
            parts["global_scale"] = np.array(top, np.float32)
        if biases is not None:
            parts["bias"] = biases[expert]
        for suffix, part in parts.items():
            tensors[f"{PREFIX}.{expert}.{projection}.{suffix}"] = library_of(part).to_host(part)
    return tensors


def confirm_activation(claim: Keywords, theirs: Callable[[Any, Any], Any]) -> None:
    """Compares `theirs(gate, up)` with ours, since a known class may have been altered."""
    sizes = np.geomspace(1 / 16, 1024, 16, dtype=np.float32)
    gate, up = np.meshgrid(*[np.concatenate([-sizes, sizes])] * 2)
    settings = {key: value for key, value in claim.items() if key != "activation"}
    ours = getattr(_gated, str(claim["activation"]))(np.hstack([gate, up]), **settings)
    # Where the gate's function nears zero, its rounding error is absolute.
    if not np.all(abs(theirs(gate, up) - ours) <= 1e-5 * (abs(ours) + abs(up) + 1)):
        raise DeclinedError(f"its activation does not give the values of {claim['activation']}")


class PathWatch:
    """Warns of the first call that takes the unfused path. A model's layers share one."""

    def __init__(self) -> None:
        self._has_warned = False

    def check(self, layer: SwitchGLU, indices_shape: Sequence[int], dtype: Any) -> None:
        if self._has_warned:
            return
        plan = layer.plan(math.prod(indices_shape[:-1]), indices_shape[-1], dtype)
        if plan.path != "fused":
            self._has_warned = True
            warnings.warn(f"switchglu takes the unfused path: {plan.reason}", stacklevel=2)
