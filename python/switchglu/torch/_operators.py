"""The schemas of `torch.ops.switchglu`, each with the shapes of its results."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import _core, _gated
from ._library import library, operator

_GATING = "str activation, float alpha, float limit, bool interleaved"
_FORMAT = "int? group_size=None, int? bits=None, str mode='affine', float? global_scale=None"
_PACKED = "Tensor packed, str layout"


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    gate_up, *ctx.settings = inputs
    ctx.save_for_backward(gate_up)


def _differentiate(ctx: Any, y_gradient: Tensor) -> tuple[Tensor | None, ...]:
    backward = torch.ops.switchglu.gated_activation_backward
    return backward(*ctx.saved_tensors, y_gradient, *ctx.settings), *[None] * len(ctx.settings)


@operator(f"gated_activation(Tensor gate_up, {_GATING}) -> Tensor", _differentiate, _remember)
def _gated_activation(gate_up: Tensor, *_: Any) -> Tensor:
    return gate_up.new_empty((*gate_up.shape[:-1], gate_up.shape[-1] // 2))


@operator(f"gated_activation_backward(Tensor gate_up, Tensor y_gradient, {_GATING}) -> Tensor")
def _gated_activation_backward(gate_up: Tensor, *_: Any) -> Tensor:
    return gate_up.new_empty(gate_up.shape)


# The activations by name are those two in disguise.
for _name, _settings in {
    "swiglu": "",
    "geglu": "",
    "clipped_swiglu": "float swiglu_alpha=1.702, float swiglu_limit=7.0, ",
    "clamped_swiglu": "float swiglu_limit=10.0, ",
}.items():
    library.define(f"{_name}(Tensor gate_up, {_settings}*, bool interleaved=False) -> Tensor")
    library.impl(_name, getattr(_gated, _name), "CompositeImplicitAutograd")


@operator(
    "gather_qmm(Tensor x, Tensor w, Tensor scales, Tensor? biases=None, "
    f"Tensor? lhs_indices=None, Tensor? rhs_indices=None, {_FORMAT}) -> Tensor"
)
def _gather_qmm(
    x: Tensor, w: Tensor, _s: Any, _b: Any, lhs: Tensor | None, rhs: Tensor | None, *_: Any
) -> Tensor:
    batch = torch.broadcast_shapes(
        x.shape[:-2] if lhs is None else lhs.shape, w.shape[:-2] if rhs is None else rhs.shape
    )
    return x.new_empty((*batch, x.shape[-2], w.shape[-2]))


@operator(
    "fused_gate_qmv_silu_mul(Tensor x, Tensor gate_w, Tensor gate_s, Tensor? gate_b, "
    f"Tensor indices, Tensor x_up, {_FORMAT}) -> Tensor"
)
def _fused_gate(x: Tensor, _w: Any, _s: Any, _b: Any, _ids: Any, x_up: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x_up.shape)


@operator("gather_sort(Tensor x, Tensor indices) -> (Tensor, Tensor, Tensor)")
def _gather_sort(x: Tensor, indices: Tensor) -> tuple[Tensor, ...]:
    pairs = indices.numel()
    return (
        x.new_empty((pairs, *x.shape[-2:])),
        x.new_empty(pairs, dtype=indices.dtype if indices.itemsize >= 4 else torch.int32),
        x.new_empty(pairs, dtype=torch.int32),
    )


@operator("scatter_unsort(Tensor x, Tensor inv_order) -> Tensor")
def _scatter_unsort(x: Tensor, inv_order: Tensor) -> Tensor:
    return x.new_empty((*inv_order.shape, *x.shape[1:]))


@operator(f"quantize(Tensor w, {_FORMAT}) -> Tensor[]")
def _quantize(w: Tensor, *how: Any) -> list[Tensor]:
    group_size, bits, is_affine, scale_type = _core.settle_format(*how[:3])
    dtype = w.dtype if is_affine else getattr(torch, scale_type)
    *rows, columns = w.shape
    codes = w.new_empty((*rows, columns * bits // 32), dtype=torch.uint32)
    scales = w.new_empty((*rows, columns // group_size), dtype=dtype)
    return [codes, scales, torch.empty_like(scales)] if is_affine else [codes, scales]


@operator(
    f"dequantize(Tensor w_q, Tensor scales, Tensor? biases=None, {_FORMAT}, "
    "str dtype='float32') -> Tensor"
)
def _dequantize(w_q: Tensor, scales: Tensor, _b: Any, *how: Any) -> Tensor:
    *rows, groups = scales.shape
    columns = _core.dequantized_columns(int(w_q.shape[-1]), int(groups), *how[:3])
    return w_q.new_empty((*rows, columns), dtype=getattr(torch, how[-1]))


@operator(
    "route(Tensor logits, Tensor? bias, int top_k, str scoring='softmax', bool normalize=True, "
    "int groups=1, int top_groups=1, float scale=1.0) -> (Tensor, Tensor)"
)
def _route(logits: Tensor, _bias: Any, top_k: int, *_: Any) -> tuple[Tensor, Tensor]:
    shape = (*logits.shape[:-1], top_k)
    return logits.new_empty(shape, dtype=torch.int32), logits.new_empty(shape, dtype=torch.float32)


@operator(f"switch_glu(Tensor x, Tensor indices, Tensor? scores, {_PACKED}) -> Tensor")
def _switch_glu(x: Tensor, indices: Tensor, scores: Tensor | None, *_: Any) -> Tensor:
    return x.new_empty((*indices.shape, x.shape[-1]) if scores is None else x.shape)


@operator(f"moe_block(Tensor x, {_PACKED}) -> Tensor")
def _moe_block(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


@operator(f"moe_block_route(Tensor x, {_PACKED}) -> (Tensor, Tensor)")
def _moe_block_route(x: Tensor, _packed: Tensor, layout: str) -> Any:
    return _route(x, None, _core.top_k_of(layout))
