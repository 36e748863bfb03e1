"""DeepGEMM's M-grouped FP8 GEMMs, from the copy in the vllm wheel.

The contiguous layout runs as in vLLM. The masked one has SGLang's kernels around it, because vLLM
fills that layout quickly only through an all-to-all between GPUs.
"""

import functools
from collections.abc import Callable, Sequence

import torch

from switchglu.cli.shapes import Shape

from ..weights import FP8_BLOCK, Format, random_weights
from ..workload import Inputs, Workload
from . import sglang_glue, vllm_glue
from .arm import MAX_8_BIT_ERRORS, Arm, Call, Stage, Tensors

_deep_gemm = vllm_glue.module("utils.deep_gemm")
_DeepGemmExperts = vllm_glue.moe("experts.deep_gemm_moe").DeepGemmExperts
_permute = sglang_glue.kernels("moe.ep_moe_kernels")
_quantize = sglang_glue.kernels("quantization.per_token_group_quant").per_token_group_quant

Layer = Callable[[Inputs], torch.Tensor]

_ROW_MULTIPLE = 256  # of an expert's rows in the masked layout, as in SGLang
_MAX_MASKED_BYTES = 8 << 30  # The masked layout has room for every token in every expert.


def load(workload: Workload) -> Arm:
    if not _deep_gemm.is_deep_gemm_supported():
        raise RuntimeError("vLLM disables it: check the GPU, nvcc and VLLM_USE_DEEP_GEMM")
    shape = workload.shape
    weights = random_weights(shape, Format.FP8, workload.device)
    copies = vllm_glue.fp8_copies(workload, weights)
    contiguous = [vllm_glue.Fp8Layer(_DeepGemmExperts, workload, copy) for copy in copies]
    masked = [functools.partial(_masked, shape, gate_up, down) for gate_up, down in copies]

    def stage(layers: Sequence[Layer], inputs: Inputs, copy: int) -> Call:
        def call() -> torch.Tensor:
            with vllm_glue.LOCK:
                return layers[copy](inputs)

        return call

    def variants(tokens: int) -> dict[str, Stage]:
        stages: dict[str, Stage] = {"contiguous": functools.partial(stage, contiguous)}
        # A row has each GEMM's input in 8 bits and its output in 16.
        row_bytes = 3 * shape.hidden_size + 5 * shape.intermediate_size
        if shape.experts * _masked_rows(tokens) * row_bytes <= _MAX_MASKED_BYTES:
            stages["masked"] = functools.partial(stage, masked)
        return stages

    return Arm(weights, len(copies), variants, MAX_8_BIT_ERRORS["cuda"])


def _masked_rows(tokens: int) -> int:
    return tokens + -tokens % _ROW_MULTIPLE


def _masked(shape: Shape, gate_up: Tensors, down: Tensors, inputs: Inputs) -> torch.Tensor:
    x, ids = inputs.x, inputs.ids
    rows, expected_rows = _masked_rows(len(x)), -(-ids.numel() // shape.experts)
    counts, places = _permute.fused_moe_dispatch_index(ids, shape.experts, rows)

    def project(quantized: tuple[torch.Tensor, torch.Tensor], tensors: Tensors) -> torch.Tensor:
        outputs = x.new_empty(shape.experts, rows, tensors["codes"].shape[1])
        matrices = tensors["codes"], tensors["scales"]
        _deep_gemm.fp8_m_grouped_gemm_nt_masked(quantized, matrices, outputs, counts, expected_rows)
        return outputs

    between = _quantize(
        project(_scatter(inputs, places, shape.experts, rows), gate_up),
        group_size=FP8_BLOCK,
        fuse_silu_and_mul=True,
        masked_m=counts,
        column_major_scales=True,
    )
    y = torch.empty_like(x)
    _permute.post_reorder_deepgemm(
        project(between, down), y, places, ids, inputs.scores, shape.top_k, *x.shape, 1.0
    )
    return y


def _scatter(
    inputs: Inputs, places: torch.Tensor, experts: int, rows: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Quantizes x and copies each token to its experts, with the scales as TMA reads them."""
    codes, scales = _quantize(inputs.x, group_size=FP8_BLOCK)
    (tokens, hidden_size), groups = codes.shape, scales.shape[1]
    placed_codes = codes.new_empty(experts, rows, hidden_size)
    placed_scales = scales.new_empty(experts, groups, rows)
    _permute.fill_gateup_input_triton_kernel[(tokens,)](
        input_ptr=codes,
        scale_ptr=scales,
        gateup_input_ptr=placed_codes,
        gateup_input_scale_ptr=placed_scales,
        src2dst_ptr=places,
        topk_ids_ptr=inputs.ids,
        topk=inputs.ids.shape[1],
        hidden_size=hidden_size,
        scale_size=groups,
        m_max=rows,
        scale_row_stride=scales.stride(0),
        scale_col_stride=scales.stride(1),
        BLOCK_SIZE=1024,
        IS_FP8=True,
        SCALE_MN_MAJOR=True,
    )
    return placed_codes, placed_scales.mT
