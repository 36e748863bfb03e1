"""switchglu's fused path, twice to show the noise, and its unfused path."""

import functools
import tempfile
from pathlib import Path

import torch

from switchglu import SwitchGLU, _core
from switchglu.cli.options import asking_for

from .. import checkpoints
from ..report import FUSED, FUSED_AGAIN, UNFUSED
from ..weights import Format, Projection, Weights, random_weights, served_format
from ..workload import Inputs, Workload
from .arm import MAX_8_BIT_ERRORS, Arm, Call, Stage


def load(workload: Workload) -> dict[str, Arm]:
    shape, format = workload.shape, served_format(workload)
    if workload.scheme == "mlx" and format is not Format.MXFP4:
        format = Format.AFFINE_8 if workload.bits == 8 else Format.AFFINE
    weights = random_weights(shape, format, workload.device, workload.group_size)

    with tempfile.TemporaryDirectory() as folder:
        checkpoints.write(Path(folder), weights, workload)
        copy = functools.partial(
            SwitchGLU.load,
            folder,
            checkpoints.PREFIX,
            activation=shape.activation,
            device=workload.device,
            act_bits=workload.act_bits,
        )
        layers = [copy()]
        layers += [copy() for _ in range(workload.copies(layers[0].weight_bytes) - 1)]
    fused = _arm(weights, layers, workload, "fused")
    return {
        FUSED: fused,
        FUSED_AGAIN: fused,
        UNFUSED: _arm(weights, layers, workload, "gather_qmm"),
    }


def _arm(
    weights: Weights[Projection], layers: list[SwitchGLU], workload: Workload, path: str
) -> Arm:
    def stage(inputs: Inputs, copy: int) -> Call:
        def call() -> torch.Tensor:
            with asking_for(path):
                return layers[copy](inputs.x, inputs.ids, inputs.scores)

        return call

    def variants(tokens: int) -> dict[str, Stage]:
        with asking_for(path):
            plan = layers[0].plan(tokens, weights.shape.top_k, workload.dtype)
        if plan.path != path:
            raise RuntimeError(f"the path is {plan.path}, not {path}: {plan.reason}")
        return {plan.kernel: stage}

    exact = _core.error_bound(workload.dtype)
    bound = MAX_8_BIT_ERRORS[workload.device] if workload.act_bits else exact
    return Arm(weights, len(layers), variants, bound)
