"""From a library's weights and activation to a layer."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .. import _core, ops
from .._arguments import dtype_name
from .._arrays import empty, to_host
from .._layers import Keywords, SwitchGLU
from .._quantization import Format, QuantizationPolicy, check_error
from ..ops import dequantize, quantize

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
PARTS = ("weight", "scales", "biases")


class DeclinedError(ValueError):
    """Says why a module has to stay as it is."""


def shape_of(layer: SwitchGLU) -> tuple[int, int, int]:
    return layer.num_experts, layer.hidden_size, layer.intermediate_size


def warming_tokens(layer: SwitchGLU) -> tuple[int, ...]:
    """A GPU loads a kernel at its first launch. Decoding and prompts have different ones."""
    return (1,) if layer.device == "cpu" else (1, 16, 512)


def check_format(
    form: Format | None, shape: Sequence[int], top_k: int = 1, device: str = "cpu"
) -> None:
    """`shape` is E, H and I. Without `form`, the weights stay unquantized."""
    experts, hidden_size, intermediate_size = shape
    group_size, bits, mode = form or (0, 0, "none")
    try:
        if form is not None:
            for columns in (hidden_size, intermediate_size):
                QuantizationPolicy(form).format_for("experts", "this module", columns)
        stored = (mode, bits, group_size, "float32")
        spec = _core.make_spec(experts, hidden_size, intermediate_size, False, "swiglu", *stored)
        spec.plan(1, top_k, "float32", device)
    except ValueError as error:
        raise DeclinedError(str(error)) from error


def quantize_experts(tensors: dict[str, Any], requested: Format) -> dict[str, Any]:
    """Quantizes the stack "down_proj.weight" and the others, and keeps any biases."""
    quantized, policy = dict(tensors), QuantizationPolicy(requested)
    for projection in PROJECTIONS:
        if (stack := tensors.get(f"{projection}.weight")) is None:
            continue
        form = policy.format_for("experts", projection, stack.shape[-1])
        assert form is not None
        parts = _quantize_stack(stack, form)
        error = _sampled_error(stack, parts, form)
        check_error(projection, form, dtype_name(stack.dtype), error, has_global_scale=True)
        quantized |= {f"{projection}.{suffix}": part for suffix, part in parts.items()}
    return quantized


def _quantize_stack(stack: Any, form: Format) -> dict[str, Any]:
    """Works on one matrix at a time, on its own device. The results are in host memory."""
    parts = {}
    if form.mode == "nvfp4":
        parts["global_scale"] = np.array([float(abs(m).max()) or 1 for m in stack], np.float32)
    for expert, matrix in enumerate(stack):
        results = quantize(matrix, *form, global_scale=_global_scale(parts, expert))
        for suffix, part in zip(PARTS, map(to_host, results), strict=False):
            if expert == 0:
                shape = [len(stack), *part.shape]
                parts[suffix] = empty(part, shape, dtype_name(part.dtype))
            parts[suffix][expert] = part
    return parts


def _sampled_error(stack: Any, parts: dict[str, Any], form: Format) -> float:
    """The relative L2 error of about 16 rows in each of about 8 experts."""
    experts, rows, _ = stack.shape
    sample, restored, errors = slice(None, None, max(1, rows // 16)), [], []
    for expert in range(0, experts, max(1, experts // 8)):
        codes, scales, *biases = (parts[name][expert, sample] for name in PARTS if name in parts)
        offsets, scale = biases[0] if biases else None, _global_scale(parts, expert)
        values = dequantize(codes, scales, offsets, *form, global_scale=scale)
        restored.append(values.tolist())
        errors.append((values - to_host(stack[expert, sample])).tolist())
    signal = np.linalg.norm(np.subtract(restored, errors))
    return float(np.linalg.norm(errors) / signal) if signal else 0


def _global_scale(parts: dict[str, Any], expert: int) -> float | None:
    return float(parts["global_scale"][expert]) if "global_scale" in parts else None


def confirm_activation(claim: Keywords, theirs: Callable[[Any, Any], Any]) -> None:
    """Compares `theirs(gate, up)` with ours, since a known class may have been altered."""
    sizes = np.geomspace(1 / 16, 1024, 16, dtype=np.float32)
    gate, up = np.meshgrid(*[np.concatenate([-sizes, sizes])] * 2)
    settings = {key: value for key, value in claim.items() if key != "activation"}
    if claim["activation"] == "relu2":
        ours = np.maximum(up, 0) ** 2
    else:
        ours = getattr(ops, str(claim["activation"]))(np.hstack([gate, up]), **settings)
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
