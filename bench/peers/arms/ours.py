"""switchglu's fused path, twice to show the noise, and its unfused path."""

import torch

from switchglu import SwitchGLU, _core
from switchglu.cli.options import asking_for

from ..report import FUSED, FUSED_AGAIN, UNFUSED
from ..weights import Format, Projection, Weights, random_weights
from ..workload import Inputs, Workload
from .arm import Arm, Call, Stage, Tensors

PREFIX = "mlp.switch_mlp"


def load(workload: Workload) -> dict[str, Arm]:
    shape = workload.shape
    affine = Format.AFFINE_8 if workload.bits == 8 else Format.AFFINE
    format = Format.MXFP4 if shape.mode == "mxfp4" else affine
    weights = random_weights(shape, format, workload.device)
    checkpoint = as_checkpoint(weights)

    def copy() -> SwitchGLU:
        return SwitchGLU.from_weights(
            checkpoint, PREFIX, mode=shape.mode, activation=shape.activation, device=workload.device
        )

    layers = [copy()]
    layers += [copy() for _ in range(workload.copies(layers[0].weight_bytes) - 1)]
    fused = _arm(weights, layers, workload.dtype, "fused")
    return {
        FUSED: fused,
        FUSED_AGAIN: fused,
        UNFUSED: _arm(weights, layers, workload.dtype, "gather_qmm"),
    }


def _arm(weights: Weights[Projection], layers: list[SwitchGLU], dtype: str, path: str) -> Arm:
    def stage(inputs: Inputs, copy: int) -> Call:
        def call() -> torch.Tensor:
            with asking_for(path):
                return layers[copy](inputs.x, inputs.ids, inputs.scores)

        return call

    def variants(tokens: int) -> dict[str, Stage]:
        with asking_for(path):
            plan = layers[0].plan(tokens, weights.shape.top_k, dtype)
        if plan.path != path:
            raise RuntimeError(f"the path is {plan.path}, not {path}: {plan.reason}")
        return {plan.kernel: stage}

    return Arm(weights, len(layers), variants, _core.error_bound(dtype))


def as_checkpoint(weights: Weights[Projection]) -> Tensors:
    """On the host, under MLX's names for the layer `PREFIX`."""
    width = weights.shape.intermediate_size
    return (
        _module("gate", weights.gate_up, slice(width))
        | _module("up", weights.gate_up, slice(width, None))
        | _module("down", weights.down, slice(None))
    )


def _module(name: str, projection: Projection, rows: slice) -> Tensors:
    tensors = {"weight": projection.codes, "scales": projection.scales}
    if projection.format.is_affine:
        tensors["biases"] = projection.offsets
    if projection.bias is not None:
        tensors["bias"] = projection.bias
    tensors = {part: tensor[:, rows].contiguous().cpu() for part, tensor in tensors.items()}
    tensors["weight"] = tensors["weight"].view(torch.uint32)
    return {f"{PREFIX}.{name}_proj.{part}": tensor for part, tensor in tensors.items()}
