"""mlx-lm's `SwitchGLU`: three of MLX's `gather_qmm`, with the weighted sum of its MoE blocks."""

import time
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np
import torch
from mlx_lm.models import activations, switch_layers

from .. import checkpoints
from ..reference import SWIGLU_ALPHA, SWIGLU_LIMIT
from ..weights import Format, Projection, Weights, random_weights
from ..workload import Inputs, Workload
from .arm import Arm, Call


class Evaluation:
    """No graph of PyTorch's can capture MLX, so this times `mx.eval`, with its work on the host.

    The calls do not depend on each other, so MLX may overlap them.
    """

    def __init__(self, calls: Sequence[Call], device: str) -> None:
        self._calls, self._device = calls, device
        self._last: Any = None

    def __call__(self) -> float:
        outputs = [call() for call in self._calls]
        began = time.perf_counter()
        mx.eval(outputs)
        seconds = time.perf_counter() - began
        self._last = outputs[-1]
        return seconds

    @property
    def output(self) -> torch.Tensor:
        return torch.from_numpy(np.array(self._last.astype(mx.float32))).to(self._device)


def load(workload: Workload) -> Arm:
    mx.set_default_device(mx.gpu if workload.device == "cuda" else mx.cpu)
    format = Format.MXFP4 if workload.shape.mode == "mxfp4" else Format.AFFINE
    weights = random_weights(workload.shape, format, workload.device, workload.group_size)
    tensors = checkpoints.as_mlx(weights)
    copies = workload.copies(sum(tensor.nbytes for tensor in tensors.values()))
    layers = [_layer(weights, tensors) for _ in range(copies)]

    def stage(inputs: Inputs, copy: int) -> Call:
        x, ids, scores = map(_to_mlx, (inputs.x, inputs.ids, inputs.scores.to(inputs.x.dtype)))
        return lambda: (layers[copy](x, ids) * scores[..., None]).sum(axis=-2)

    return Arm(
        weights,
        copies,
        lambda tokens: {"gather_qmm": stage},
        own_timer=lambda calls: Evaluation(calls, workload.device),
    )


def _layer(weights: Weights[Projection], tensors: checkpoints.Tensors) -> Any:
    shape = weights.shape
    is_clipped = shape.activation == "clipped_swiglu"
    activation = (
        activations.SwigluOAI(SWIGLU_ALPHA, SWIGLU_LIMIT) if is_clipped else switch_layers.SwiGLU()
    )
    # MLX is lazy, so the random weights that this starts with are never computed.
    layer = switch_layers.SwitchGLU(
        shape.hidden_size, shape.intermediate_size, shape.experts, activation, shape.bias
    )
    for name in ("gate_proj", "up_proj", "down_proj"):
        layer[name] = layer[name].to_quantized(weights.down.group_size, 4, shape.mode)
    start = len(checkpoints.PREFIX) + 1
    return layer.load_weights([(name[start:], _to_mlx(t)) for name, t in tensors.items()])


def _to_mlx(tensor: torch.Tensor) -> Any:
    """An array from the host is in managed memory. A kernel's result is in the GPU's own."""
    dtype = {torch.int32: mx.uint32, torch.uint8: mx.uint8, torch.bfloat16: mx.bfloat16}
    managed = mx.array(tensor.cpu().view(torch.uint8).numpy()).view(dtype[tensor.dtype])
    array = managed + 0
    mx.eval(array)
    del managed
    mx.clear_cache()  # MLX would give the managed buffer to a later result.
    return array
