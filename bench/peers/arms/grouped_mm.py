"""transformers' default experts: PyTorch's grouped GEMM on bfloat16 weights, with its glue."""

import functools
from types import SimpleNamespace

import torch
from transformers.integrations.moe import grouped_mm_experts_forward

from ..reference import activate
from ..weights import Format, Projection, random_weights
from ..workload import DTYPE, Inputs, Workload
from .arm import Arm, Call, Tensors, cold_copies


def load(workload: Workload) -> Arm:
    shape = workload.shape
    weights = random_weights(shape, Format.BFLOAT16, workload.device)
    copies = cold_copies(workload, _expand(weights.gate_up), _expand(weights.down))

    def stage(inputs: Inputs, copy: int) -> Call:
        gate_up, down = copies[copy]
        experts = SimpleNamespace(
            num_experts=shape.experts,
            has_gate=True,
            has_bias=shape.bias,
            is_transposed=False,
            gate_up_proj=gate_up["weight"],
            gate_up_proj_bias=gate_up.get("bias"),
            down_proj=down["weight"],
            down_proj_bias=down.get("bias"),
            _apply_gate=functools.partial(activate, shape.activation),
        )
        ids, scores = inputs.ids.long(), inputs.scores.to(DTYPE)
        return functools.partial(grouped_mm_experts_forward, experts, inputs.x, ids, scores)

    return Arm(weights, len(copies), lambda tokens: {"eager": stage})


def _expand(projection: Projection) -> Tensors:
    experts, rows, pairs = projection.codes.shape
    weight = torch.empty(experts, rows, 2 * pairs, dtype=DTYPE, device=projection.codes.device)
    for expert in range(experts):
        weight[expert] = projection.matrix(expert)
    return {"weight": weight} | ({} if projection.bias is None else {"bias": projection.bias})
