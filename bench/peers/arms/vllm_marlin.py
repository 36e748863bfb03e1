"""Marlin MoE from the vllm wheel, called as `MarlinExperts` calls it."""

import functools

import torch

from ..weights import Format, random_weights, served_format
from ..workload import Inputs, Workload
from . import marlin_layout, vllm_glue
from .arm import Arm, Call, Stage, cold_copies

_ops = vllm_glue.module("_custom_ops")
_types = vllm_glue.module("scalar_type").scalar_types
_align = vllm_glue.moe("moe_align_block_size").moe_align_block_size
# The public function around this one cannot be told the block size.
_gemms = vllm_glue.moe("experts.marlin_moe")._fused_marlin_moe


def load(workload: Workload) -> Arm:
    shape = workload.shape
    format = served_format(workload)
    weights = random_weights(shape, format, workload.device, workload.group_size)
    repack = functools.partial(_ops.gptq_marlin_repack, num_bits=4)
    copies = cold_copies(workload, *marlin_layout.pack(weights, repack))
    processors = torch.cuda.get_device_properties(0).multi_processor_count
    locks = torch.zeros(4 * processors, dtype=torch.int32, device=workload.device)

    def stage(block: int, inputs: Inputs, copy: int) -> Call:
        gate_up, down = copies[copy]

        def call() -> torch.Tensor:
            order = _align(inputs.ids, block, shape.experts, ignore_invalid_experts=True)
            each = _gemms(
                hidden_states=inputs.x,
                w1=gate_up["codes"],
                w1_scale=gate_up["scales"],
                w1_zeros=gate_up.get("zeros"),
                bias1=None,
                w2=down["codes"],
                w2_scale=down["scales"],
                w2_zeros=down.get("zeros"),
                bias2=None,
                quant_type=_types.uint4 if format is Format.ZERO_POINT else _types.uint4b8,
                topk_weights=inputs.scores,
                num_topk=shape.top_k,
                apply_router_weight_on_input=False,
                expert_map=None,
                block_size_m=block,
                sorted_token_ids=order[0],
                expert_ids=order[1],
                num_tokens_post_padded=order[2],
                workspace=locks,
            )
            y = torch.empty_like(inputs.x)
            _ops.moe_sum(each.view(*inputs.ids.shape, -1), y)
            return y

        return call

    def variants(tokens: int) -> dict[str, Stage]:
        blocks = marlin_layout.blocks(workload, tokens)
        return {f"block {block}": functools.partial(stage, block) for block in blocks}

    return Arm(weights, len(copies), variants)
