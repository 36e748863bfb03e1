"""Imports vLLM's MoE modules, and runs its block FP8 experts classes without the engine."""

import importlib
import os
import threading
from types import ModuleType
from typing import Any

import torch

from ..weights import FP8_BLOCK, Projection, Weights
from ..workload import DTYPE, Inputs, Workload
from .arm import Tensors, cold_copies

# By default vLLM rounds scales to powers of two, which Hopper does not need. That requantizes
# DeepGEMM's weights, and costs the Triton experts their fused activation and quantization.
os.environ.setdefault("VLLM_USE_DEEP_GEMM_E8M0", "0")

BLOCK_SHAPE = [FP8_BLOCK, FP8_BLOCK]

LOCK = threading.Lock()
"""A call holds this, since a rehearsal has many threads, and vLLM's tuning override and
DeepGEMM's alignment and kernel cache are global."""


def module(name: str) -> ModuleType:
    return importlib.import_module(f"vllm.{name}")


def moe(name: str) -> ModuleType:
    return module(f"model_executor.layers.fused_moe.{name}")


_config = moe("config")
_quantize = moe("utils").moe_kernel_quantize_input
_SILU = moe("activation").MoEActivation.SILU


def fp8_copies(workload: Workload, weights: Weights[Projection]) -> list[list[Tensors]]:
    """Returns cold copies of the codes as they are, with a float32 scale for each block."""

    def pack(projection: Projection) -> Tensors:
        return {
            "codes": projection.codes.view(torch.float8_e4m3fn),
            "scales": projection.scales[:, ::FP8_BLOCK].float().contiguous(),
        }

    return cold_copies(workload, pack(weights.gate_up), pack(weights.down))


class Fp8Layer:
    """One copy of the weights under one of vLLM's modular experts classes."""

    def __init__(self, experts_class: Any, workload: Workload, copy: list[Tensors]) -> None:
        shape = self._shape = workload.shape
        self.w1, self.w2 = (tensors["codes"] for tensors in copy)
        self.quant_config = _config.fp8_w8a8_moe_quant_config(
            w1_scale=copy[0]["scales"], w2_scale=copy[1]["scales"], block_shape=BLOCK_SHAPE
        )
        moe_config = _config.FusedMoEConfig(
            num_experts=shape.experts,
            num_local_experts=shape.experts,
            num_logical_experts=shape.experts,
            experts_per_token=shape.top_k,
            hidden_dim=shape.hidden_size,
            intermediate_size=shape.intermediate_size,
            activation=_SILU,
            in_dtype=DTYPE,
            device=workload.device,
            routing_method=_config.RoutingMethodType.Renormalize,
            moe_parallel_config=_config.FusedMoEParallelConfig.make_no_parallel(),
        )
        self._experts = experts_class(moe_config=moe_config, quant_config=self.quant_config)

    def __call__(self, inputs: Inputs) -> torch.Tensor:
        """Launches the kernels that `FusedMoEKernel` does on one GPU.

        That class takes its scratch memory from one global buffer, and frees the buffer to grow
        it, even under a graph that was captured earlier.
        """
        x, shape = inputs.x, self._shape
        codes, scales = _quantize(x, None, self.w1.dtype, False, BLOCK_SHAPE)
        workspace13, workspace2, _ = self._experts.workspace_shapes(
            M=len(x),
            N=2 * shape.intermediate_size,
            K=shape.hidden_size,
            topk=shape.top_k,
            global_num_experts=shape.experts,
            local_num_experts=shape.experts,
            expert_tokens_meta=None,
            activation=_SILU,
        )
        y = torch.empty_like(x)
        self._experts.apply(
            output=y,
            hidden_states=codes,
            w1=self.w1,
            w2=self.w2,
            topk_weights=inputs.scores,
            topk_ids=inputs.ids,
            activation=_SILU,
            global_num_experts=shape.experts,
            expert_map=None,
            a1q_scale=scales,
            a2_scale=None,
            workspace13=x.new_empty(workspace13),
            workspace2=x.new_empty(workspace2),
            expert_tokens_meta=None,
            apply_router_weight_on_input=False,
        )
        return y
