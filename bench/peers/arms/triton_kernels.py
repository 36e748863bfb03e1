"""Triton's MXFP4 experts, from the copy in the vllm wheel and with vLLM's settings."""

import functools
import importlib
from typing import Any

import torch
import triton
import triton.language as tl

from ..reference import SWIGLU_ALPHA, SWIGLU_LIMIT
from ..weights import Format, Projection, random_weights
from ..workload import DTYPE, Inputs, Workload
from . import wheels
from .arm import Arm, Call, Stage, Tensors, cold_copies

# The package of this name on PyPI is unrelated.
wheels.import_file("triton_kernels", "vllm", "third_party/triton_kernels/__init__.py")
_ogs, _routing, _swiglu, _tensor, _layout = (
    importlib.import_module(f"triton_kernels.{name}")
    for name in ("matmul_ogs", "routing", "swiglu", "tensor", "tensor_details.layout")
)

_WARPS = 8
_SWIZZLE_BYTES = 1 << 26  # at a time, since swizzling takes many times its input's memory


def _plain_swiglu(gate_up, alpha):  # type: ignore[no-untyped-def]  # Triton reads annotations.
    """The package's own epilogue is gpt-oss's, which adds one to up."""
    gate, up = tl.split(tl.reshape(gate_up, (gate_up.shape[0], gate_up.shape[1] // 2, 2)))
    return gate / (1 + tl.exp(-alpha * gate)) * up


def load(workload: Workload) -> Arm:
    shape = workload.shape
    weights = random_weights(shape, Format.MXFP4, workload.device)
    copies = cold_copies(workload, _pack(weights.gate_up, parts=2), _pack(weights.down, parts=1))
    if torch.cuda.get_device_capability() == (9, 0):
        _ogs.update_opt_flags_constraints({"split_k": 1})
    activation = _activation(shape.activation)

    def stage(inputs: Inputs, copy: int) -> Call:
        gate_up = _gemm(copies[copy][0], 2 * shape.intermediate_size, shape.hidden_size)
        down = _gemm(copies[copy][1], shape.hidden_size, shape.intermediate_size)
        # The package's top-k kernel delivers all three.
        bits = _bit_matrix(inputs.ids, shape.experts)
        ids, scores = inputs.ids.short(), inputs.scores.to(DTYPE)

        def call() -> torch.Tensor:
            chosen = _tensor.Bitmatrix(
                bits, shape=[len(ids), 32 * bits.shape[1]], shape_max=[len(ids), None]
            )
            routing, gather, scatter = _routing.routing_from_bitmatrix(
                chosen, scores, ids, shape.experts, shape.top_k
            )
            between = gate_up(
                inputs.x, routing_data=routing, gather_indx=gather, fused_activation=activation
            )
            return down(
                between, routing_data=routing, scatter_indx=scatter, gammas=routing.gate_scal
            )

        return call

    stages: dict[str, Stage] = {"default": stage}
    return Arm(weights, len(copies), lambda tokens: stages)


def _activation(name: str) -> Any:
    if name == "swiglu":
        specs = _ogs.FnSpecs("plain_swiglu", triton.jit(_plain_swiglu), ("alpha",))
        return _ogs.FusedActivation(specs, (1.0,), 2)
    specs = _ogs.FnSpecs("swiglu", _swiglu.swiglu_fn, ("alpha", "limit"))
    return _ogs.FusedActivation(specs, (SWIGLU_ALPHA, SWIGLU_LIMIT), 2)


def _layouts(codes: tuple[int, ...], scales: tuple[int, ...]) -> tuple[Any, Any]:
    code_type, code_options = _layout.make_default_matmul_mxfp4_w_layout(mx_axis=1)
    scale_type, scale_options = _layout.make_default_matmul_mxfp4_w_scale_layout(1, _WARPS)
    return code_type(codes, **code_options), scale_type(scales, **scale_options)


def _pack(projection: Projection, parts: int) -> Tensors:
    """Interleaves the rows of `parts` stacked matrices, and swizzles them."""

    def interleave(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.unflatten(1, (parts, -1)).transpose(1, 2).flatten(1, 2)

    def swizzle(layout: Any, tensor: torch.Tensor) -> torch.Tensor:
        pieces = tensor.split(max(1, _SWIZZLE_BYTES // tensor[0].nbytes))
        return torch.cat([layout.swizzle_data(interleave(piece).mT).mT for piece in pieces]).mT

    # The kernel reads the scales of whole 128-column blocks.
    scales = torch.nn.functional.pad(projection.scales, (0, -projection.scales.shape[-1] % 4))
    code_layout, scale_layout = _layouts(projection.codes.mT.shape, scales.mT.shape)
    tensors = {
        "codes": swizzle(code_layout, projection.codes),
        "scales": swizzle(scale_layout, scales),
    }
    if projection.bias is not None:
        tensors["bias"] = interleave(projection.bias).float()
    return tensors


def _gemm(tensors: Tensors, rows: int, columns: int) -> Any:
    """`matmul_ogs` with these weights."""
    experts, groups = len(tensors["codes"]), 4 * -(-columns // 128)
    code_layout, scale_layout = _layouts((experts, columns // 2, rows), (experts, groups, rows))
    codes = _tensor.Tensor(
        _tensor.Storage(tensors["codes"], code_layout), _tensor.FP4, [experts, columns, rows]
    )
    scales = _tensor.Tensor(
        _tensor.Storage(tensors["scales"], scale_layout), torch.uint8, [experts, groups, rows]
    )
    precision = _ogs.PrecisionConfig(weight_scale=scales)
    return functools.partial(
        _ogs.matmul_ogs, w=codes, bias=tensors.get("bias"), precision_config=precision
    )


def _bit_matrix(ids: torch.Tensor, experts: int) -> torch.Tensor:
    """[tokens, words] of uint32 with a bit for each chosen expert, stored as its top-k does."""
    tokens, ids = len(ids), ids.long().T
    words = ids.new_zeros(-(-experts // 32), tokens + -tokens % 32)
    words.scatter_add_(0, ids // 32, 1 << ids % 32)
    return words.int().view(torch.uint32).T[:tokens]
