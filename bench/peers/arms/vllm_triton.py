"""vLLM's Triton fused MoE kernels, which are its default for block FP8 on one Hopper GPU."""

import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from switchglu.cli.shapes import Shape

from ..weights import Format, random_weights
from ..workload import Inputs, Workload
from . import vllm_glue
from .arm import MAX_8_BIT_ERRORS, Arm, Call, Stage
from .vllm_glue import Fp8Layer

_kernels = vllm_glue.moe("fused_moe")
_override_config = vllm_glue.module("model_executor.layers.fused_moe").override_config
_TritonExperts = vllm_glue.moe("experts.triton_moe").TritonExperts

Tuning = dict[str, Any]
Forward = Callable[[Fp8Layer, Inputs], torch.Tensor]


def load(workload: Workload) -> Arm:
    weights = random_weights(workload.shape, Format.FP8, workload.device)
    copies = vllm_glue.fp8_copies(workload, weights)
    layers = [Fp8Layer(_TritonExperts, workload, copy) for copy in copies]
    borrowed = _borrowed_tunings(workload.shape)
    # The engine runs the class, which quantizes inside the activation. The function does not.
    forwards: dict[str, Forward] = {"TritonExperts": Fp8Layer.__call__, "fused_experts": _function}

    def stage(forward: Forward, tuning: Tuning | None, inputs: Inputs, copy: int) -> Call:
        def call() -> torch.Tensor:
            with vllm_glue.LOCK, _override_config(tuning):
                return forward(layers[copy], inputs)

        return call

    def variants(tokens: int) -> dict[str, Stage]:
        tunings: dict[str, Tuning | None] = {"": None}  # None leaves the choice to vLLM.
        if borrowed:
            tunings[", H200 tuning"] = borrowed[min(borrowed, key=lambda m: abs(m - tokens))]
        return {
            name + suffix: functools.partial(stage, forward, tuning)
            for name, forward in forwards.items()
            for suffix, tuning in tunings.items()
        }

    return Arm(weights, len(layers), variants, MAX_8_BIT_ERRORS["cuda"])


def _function(layer: Fp8Layer, inputs: Inputs) -> torch.Tensor:
    return _kernels.fused_experts(
        inputs.x, layer.w1, layer.w2, inputs.scores, inputs.ids, quant_config=layer.quant_config
    )


def _borrowed_tunings(shape: Shape) -> dict[int, Tuning]:
    """On another Hopper card, returns vLLM's H200 tunings for the shape, by token count."""
    if torch.cuda.get_device_capability() != (9, 0) or "H200" in torch.cuda.get_device_name():
        return {}
    path = Path(str(_kernels.__file__)).parent / "configs"
    path /= (
        f"E={shape.experts},N={shape.intermediate_size},device_name=NVIDIA_H200,"
        "dtype=fp8_w8a8,block_shape=[128,128].json"
    )
    tunings = json.loads(path.read_text()) if path.exists() else {}
    return {int(tokens): tuning for tokens, tuning in tunings.items() if tokens.isdigit()}
