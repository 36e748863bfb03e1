"""The sort and the activation that SGLang puts around both Marlin and Humming."""

import importlib
from types import ModuleType

import torch

from ..reference import SWIGLU_ALPHA, SWIGLU_LIMIT
from . import wheels


def kernels(name: str) -> ModuleType:
    wheels.skip_init("sglang")
    return importlib.import_module(f"sglang.kernels.ops.{name}")


_silu_and_mul = kernels("activation.activation").silu_and_mul
_clipped_swiglu = kernels("activation.minimax_m3_swiglu").swiglu_oai_split
_align_one_token = kernels("moe.moe_align_single_token").moe_align_single_token
_align = wheels.import_file(
    "sglang_moe_align", "sglang", "srt/layers/moe/moe_runner/triton_utils/moe_align_block_size.py"
).moe_align_block_size


def align(ids: torch.Tensor, block: int, experts: int) -> tuple[torch.Tensor, ...]:
    """The pairs sorted by expert and padded to blocks, each block's expert, and their length."""
    if len(ids) == 1:
        return tuple(_align_one_token(ids, block, return_inactive_prefix_count=True))
    return tuple(_align(ids, block, experts, return_inactive_prefix_count=True))


def activate(activation: str, gate_up: torch.Tensor) -> torch.Tensor:
    hidden = gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2)
    if activation == "swiglu":
        _silu_and_mul(gate_up, hidden)
    else:
        _clipped_swiglu(gate_up, SWIGLU_ALPHA, 1.0, SWIGLU_LIMIT, out=hidden)
    return hidden
