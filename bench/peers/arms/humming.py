"""Humming's indexed GEMMs, as vLLM and SGLang run them, under its H100 and H20 heuristics."""

import functools
import json
from typing import Any

import torch
from humming import ops, tune
from humming.config import GemmType
from humming.config.mma import get_default_mma_type
from humming.forward import humming_forward
from humming.schema import HummingInputSchema, HummingWeightSchema
from humming.transform import prepare_and_transform_humming_tensors

from ..weights import Format, Projection, Weights, random_weights, served_format
from ..workload import DTYPE, Inputs, Workload
from . import sglang_glue
from .arm import MAX_8_BIT_ERRORS, Arm, Call, Stage, Tensors, cold_copies

_weighted_sum = sglang_glue.kernels("moe.moe_fused_mul_sum").moe_fused_mul_sum

_COMPUTE = json.dumps({"gemm_type": GemmType.INDEXED.value})


def load(workload: Workload) -> Arm:
    format = served_format(workload)
    weights = random_weights(workload.shape, format, workload.device, workload.group_size)
    inputs = {"": None}
    # Engines quantize the activations of FP8 weights unasked.
    if workload.act_bits or format is Format.FP8:
        inputs[", FP8 inputs"] = HummingInputSchema(a_dtype="float8e4m3")
    arms = {suffix: _load(workload, weights, schema) for suffix, schema in inputs.items()}

    def variants(tokens: int) -> dict[str, Stage]:
        return {
            name + suffix: stage
            for suffix, arm in arms.items()
            for name, stage in arm.variants(tokens).items()
        }

    bound = MAX_8_BIT_ERRORS["cuda"] if len(arms) > 1 else arms[""].max_error
    return Arm(weights, min(arm.copies for arm in arms.values()), variants, bound)


def _load(workload: Workload, weights: Weights[Projection], input_schema: Any) -> Arm:
    shape = workload.shape
    packed = [_pack(weights.gate_up, input_schema), _pack(weights.down, input_schema)]
    layers = [layer for layer, _ in packed]
    copies = cold_copies(workload, *(tensors for _, tensors in packed))
    locks = torch.zeros(ops.get_stream_k_locks_numel(), dtype=torch.int32, device=workload.device)

    def stage(tunings: list[dict[str, Any]], inputs: Inputs, copy: int) -> Call:
        blocks = [tuning["block_shape"][0] for tuning in tunings]

        def project(index: int, rows: torch.Tensor, order: tuple[torch.Tensor, ...]) -> Any:
            layer = layers[index]
            return humming_forward(
                layer,
                inputs=rows,
                outputs=rows.new_empty(inputs.ids.numel(), layer.shape_n - layer.pad_shape_n),
                sorted_ids=order[0],
                expert_ids=order[1],
                num_tokens_padded=order[2],
                locks=locks,
                top_k=shape.top_k if index == 0 else 1,
                valid_shape_m=inputs.ids.numel(),
                compute_config=_COMPUTE,
                tuning_config=tunings[index],
                **copies[copy][index],
            )

        def call() -> torch.Tensor:
            # The two GEMMs share a sort when they share a block size.
            orders = {
                size: sglang_glue.align(inputs.ids, size, shape.experts) for size in {*blocks}
            }
            gate_up = project(0, inputs.x, orders[blocks[0]])
            each = project(1, sglang_glue.activate(shape.activation, gate_up), orders[blocks[1]])
            return _weighted_sum(each.view(*inputs.ids.shape, -1), inputs.scores)

        return call

    heuristics = {"default": tune.get_heuristics_class()}
    if heuristics["default"] is tune.Sm90Heuristics:
        heuristics = {"H100": tune.Sm90Heuristics, "H20": tune.Sm90H20Heuristics}

    def variants(tokens: int) -> dict[str, Stage]:
        pairs = tokens * shape.top_k
        return {
            name: functools.partial(stage, [_tuning(rules, layer, pairs) for layer in layers])
            for name, rules in heuristics.items()
        }

    return Arm(weights, len(copies), variants)


def _tuning(heuristics: Any, layer: Any, pairs: int) -> dict[str, Any]:
    """What `get_heuristics_config` gives, which cannot be told whose heuristics to use."""
    tuning: dict[str, Any] = heuristics.get_config(layer, pairs, gemm_type=GemmType.INDEXED)
    tuning.setdefault("mma_type", get_default_mma_type(layer).value)
    tune._disable_indexed_input_scale_tma(tuning, GemmType.INDEXED)
    return tuning


def _pack(projection: Projection, input_schema: Any) -> tuple[Any, Tensors]:
    """Humming's description of the matrix, and its repacked tensors."""
    experts, rows, row_bytes = projection.codes.shape
    tensors = {"weight": projection.codes.view(torch.int32), "weight_scale": projection.scales}
    if projection.format is Format.MXFP4:
        types: dict[str, Any] = {"b_dtype": "float4e2m1", "bs_dtype": "float8e8m0"}
        tensors["weight_scale"] = projection.scales.view(torch.float8_e8m0fnu)
    elif projection.format is Format.FP8:
        types = {"b_dtype": "float8e4m3"}
    elif projection.format is Format.SYMMETRIC:
        types = {"b_dtype": "uint4"}
    else:
        types = {"b_dtype": "uint4", "has_zero_point": True}
        zeros = projection.zeros.mT.contiguous()  # They are packed along the rows.
        packed = (zeros[..., ::2] | zeros[..., 1::2] << 4).view(torch.int32)
        tensors["zero_point"] = packed.mT.contiguous()
    if projection.bias is not None:
        tensors["bias"] = projection.bias
    layer, repacked = prepare_and_transform_humming_tensors(
        tensors,
        shape_n=rows,
        shape_k=row_bytes * 8 // projection.format.bits,
        input_schema=input_schema,
        weight_schema=HummingWeightSchema(weight_scale_group_size=projection.group_size, **types),
        num_experts=experts,
        pad_n_to_multiple=256,
        pad_k_to_multiple=128,
        has_bias=projection.bias is not None,
        torch_dtype=DTYPE,
    )
    return layer, repacked
