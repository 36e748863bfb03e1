"""Marlin MoE from the sglang wheel, called as `fused_marlin_moe` calls it."""

import functools
import sys
from types import ModuleType, SimpleNamespace

import torch

from ..weights import Format, Projection, random_weights, served_format
from ..workload import Inputs, Workload
from . import sglang_glue
from .arm import Arm, Call, Stage, Tensors, cold_copies

_gemm = sglang_glue.kernels("moe.moe_wna16_marlin").moe_wna16_marlin_gemm
_sum = sglang_glue.kernels("moe.moe_topk_sum").moe_topk_sum
_repack = sglang_glue.kernels("quantization.gptq_marlin_repack").gptq_marlin_repack

_BLOCKS = (8, 16, 32, 48, 64)
_MIN_K_TILE = 64
_SUM_THREADS = 64  # the quickest in SGLang's own measurements
# The ids of uint4, uint4b8 and float4_e2m1f, as scalar_type.hpp packs them.
_TYPE_IDS = {
    Format.ZERO_POINT: 4 << 8 | 1 << 50,
    Format.SYMMETRIC: 4 << 8 | 8 << 17 | 1 << 50,
    Format.MXFP4: 2 | 1 << 8 | 1 << 16 | 1 << 49,
}

# The wrapper imports sgl_kernel, a large binary tied to one PyTorch, only to recognise FP8.
_scalar_type = ModuleType("sgl_kernel.scalar_type")
vars(_scalar_type)["scalar_types"] = SimpleNamespace(float8_e4m3fn=None)
sys.modules.setdefault(_scalar_type.__name__, _scalar_type)


def load(workload: Workload) -> Arm:
    shape = workload.shape
    format = served_format(workload)
    if format is Format.ZERO_POINT and workload.group_size < _MIN_K_TILE:
        raise RuntimeError(
            "its kernel loads the zero points of only the first group in a K-tile, so groups of "
            f"{workload.group_size} come out wrong"
        )
    weights = random_weights(shape, format, workload.device, workload.group_size)
    # The engines pad to Marlin's tiles, which changes only gpt-oss.
    hidden, width = (
        shape.hidden_size + -shape.hidden_size % 256,
        shape.intermediate_size + -shape.intermediate_size % 128,
    )
    copies = cold_copies(
        workload, _pack(weights.gate_up, 2, width, hidden), _pack(weights.down, 1, hidden, width)
    )
    processors = torch.cuda.get_device_properties(0).multi_processor_count
    locks = torch.zeros(4 * processors, dtype=torch.int32, device=workload.device)

    def stage(block: int, atomic: bool, inputs: Inputs, copy: int) -> Call:
        x = torch.nn.functional.pad(inputs.x, (0, hidden - shape.hidden_size))
        gate_up, down = copies[copy]

        def project(
            rows: torch.Tensor, tensors: Tensors, order: tuple[torch.Tensor, ...]
        ) -> torch.Tensor:
            outputs = tensors["scales"].shape[-1]
            return _gemm(
                a=rows,
                c_or_none=rows.new_empty(inputs.ids.numel(), outputs),
                b_q_weight=tensors["codes"],
                b_bias_or_none=tensors.get("bias"),
                b_scales=tensors["scales"],
                global_scale_or_none=None,
                b_zeros_or_none=tensors.get("zeros"),
                g_idx_or_none=None,
                perm_or_none=None,
                workspace=locks,
                sorted_token_ids=order[0],
                expert_ids=order[1],
                num_tokens_post_padded=order[2],
                topk_weights=inputs.scores,
                moe_block_size=block,
                top_k=1 if tensors is down else shape.top_k,
                mul_topk_weights=tensors is down,
                is_ep=False,
                b_q_type=SimpleNamespace(id=_TYPE_IDS[format]),
                size_m=len(rows),
                size_n=outputs,
                size_k=rows.shape[1],
                use_atomic_add=atomic,
                use_fp32_reduce=True,
                expert_ids_are_sorted=True,
                has_inactive_prefix_count=True,
            )

        def call() -> torch.Tensor:
            order = sglang_glue.align(inputs.ids, block, shape.experts)
            between = sglang_glue.activate(shape.activation, project(x, gate_up, order))
            each = project(between, down, order).view(len(x), shape.top_k, hidden)
            return _sum(each, torch.empty_like(x), threads=_SUM_THREADS)[:, : shape.hidden_size]

        return call

    def variants(tokens: int) -> dict[str, Stage]:
        """SGLang's block and its neighbours, with each reduction that it has for the format."""
        share = tokens * shape.top_k / shape.experts
        usual = sum(share >= 0.9 * block for block in _BLOCKS[:-1])
        blocks = {*_BLOCKS[max(usual - 1, 0) : usual + 2]}
        if workload.skewed:
            blocks.add(next((block for block in _BLOCKS if block >= tokens), _BLOCKS[-1]))
        return {
            f"block {block}{', atomic' * atomic}": functools.partial(stage, block, atomic)
            for block in sorted(blocks)
            for atomic in ([False] if format is Format.MXFP4 else [False, True])
        }

    return Arm(weights, len(copies), variants)


def _pack(projection: Projection, parts: int, rows: int, columns: int) -> Tensors:
    """Pads each of `parts` stacked matrices to [rows, columns], in Marlin's layouts."""
    experts, outputs = len(projection.codes), parts * rows
    groups = columns // projection.group_size

    def transposed(tensor: torch.Tensor, length: int) -> torch.Tensor:
        stack = tensor.unflatten(-2, (parts, -1))
        padding = (0, length - stack.shape[-1], 0, rows - stack.shape[-2])
        return torch.nn.functional.pad(stack, padding).flatten(-3, -2).mT.contiguous()

    def by_fragment(tensor: torch.Tensor) -> torch.Tensor:
        return _swap(transposed(tensor, groups), 8, 8)

    words = projection.codes.view(torch.int32)
    codes = words.new_empty(experts, columns // 16, 2 * outputs)
    for expert in range(experts):
        matrix = transposed(words[expert], columns // 8)
        codes[expert] = _repack(matrix, words.new_empty(0), columns, outputs, 4)

    tensors = {"codes": codes, "scales": by_fragment(projection.scales)}
    if projection.format is Format.MXFP4:
        tensors["scales"] = _swap(tensors["scales"], 2, 2).view(torch.float8_e8m0fnu)
    elif projection.format is Format.ZERO_POINT:
        zeros = _swap(by_fragment(projection.zeros), 4, 2)
        tensors["zeros"] = (zeros[..., ::2] | zeros[..., 1::2] << 4).view(torch.int32)
    if projection.bias is not None:
        bias = transposed(projection.bias[..., None], 1)
        tensors["bias"] = bias.view(-1, 4, 4, 2).transpose(1, 2).reshape(experts, outputs)
    return tensors


def _swap(tensor: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    """Transposes each run of `rows * columns` elements."""
    return tensor.view(-1, rows, columns).mT.reshape(tensor.shape)
