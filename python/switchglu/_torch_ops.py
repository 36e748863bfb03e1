"""The extension's operators as `torch.ops.switchglu`, each with its schema and its fake kernel."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from . import _core, _dispatch

Function = Callable[..., Any]

library = torch.library.Library("switchglu", "DEF")


def operator(
    schema: str, backward: Function | None = None, setup_context: Function | None = None
) -> Callable[[Function], Function]:
    """Decorates the fake implementation. Without `backward`, asking for a gradient is an error."""

    def register(fake: Function) -> Function:
        name = library.define(schema)
        overload = getattr(torch.ops.switchglu, name).default
        defaults = [argument.default_value for argument in overload._schema.arguments]

        def completed(function: Function) -> Function:
            """The dispatcher leaves out the last arguments if they have their default values."""
            return lambda *arguments: function(*arguments, *defaults[len(arguments) :])

        library.impl(name, completed(partial(_dispatch.run, name)), "CompositeExplicitAutograd")
        torch.library.register_fake(overload, completed(fake), lib=library)
        torch.library.register_autograd(
            overload,
            backward or _refusal(name),
            setup_context=setup_context or _remember_shapes,
            lib=library,
        )
        return fake

    return register


def _remember_shapes(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.shapes = [value.shape if isinstance(value, torch.Tensor) else None for value in inputs]


def _refusal(name: str) -> Function:
    """torch.compile traces a backward pass that may never run, so an operator in it refuses."""

    def backward(ctx: Any, *gradients: Any) -> tuple[torch.Tensor | None, ...]:
        given = next(g for g in tree_leaves(gradients) if g is not None and g.is_floating_point())
        return tuple(
            torch.ops.switchglu._no_backward(given, shape, name) if needed else None
            for shape, needed in zip(ctx.shapes, ctx.needs_input_grad, strict=False)
        )

    return backward


def _no_backward(gradient: torch.Tensor, shape: list[int], name: str) -> torch.Tensor:
    if name == "gated_activation_backward":
        raise RuntimeError("switchglu's gated activations have no second derivative")
    raise RuntimeError(
        f"switchglu.{name} has no backward pass: detach its inputs, or use torch.no_grad()"
    )


library.define("_no_backward(Tensor gradient, SymInt[] shape, str name) -> Tensor")
library.impl("_no_backward", _no_backward, "CompositeExplicitAutograd")
torch.library.register_fake(
    "switchglu::_no_backward", lambda gradient, shape, _: gradient.new_empty(shape), lib=library
)


_ACTIVATION = "str activation, float alpha, float limit, bool interleaved"
_FORMAT = "int? group_size=None, int? bits=None, str mode='affine', float? global_scale=None"
_PACKED = "Tensor packed, str layout"


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    gate_up, *ctx.settings = inputs
    ctx.save_for_backward(gate_up)


def _differentiate(ctx: Any, y_gradient: Tensor) -> tuple[Tensor | None, ...]:
    backward = torch.ops.switchglu.gated_activation_backward
    return backward(*ctx.saved_tensors, y_gradient, *ctx.settings), *[None] * len(ctx.settings)


@operator(f"gated_activation(Tensor gate_up, {_ACTIVATION}) -> Tensor", _differentiate, _remember)
def _gated_activation(gate_up: Tensor, *_: Any) -> Tensor:
    return gate_up.new_empty((*gate_up.shape[:-1], gate_up.shape[-1] // 2))


@operator(f"gated_activation_backward(Tensor gate_up, Tensor y_gradient, {_ACTIVATION}) -> Tensor")
def _gated_activation_backward(gate_up: Tensor, *_: Any) -> Tensor:
    return gate_up.new_empty(gate_up.shape)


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
def _quantize(w: Tensor, *form: Any) -> list[Tensor]:
    group_size, bits, is_affine, scale_type = _core.resolve_format(*form[:3])
    dtype = w.dtype if is_affine else getattr(torch, scale_type)
    *rows, columns = w.shape
    codes = w.new_empty((*rows, columns * bits // 32), dtype=torch.uint32)
    scales = w.new_empty((*rows, columns // group_size), dtype=dtype)
    return [codes, scales, torch.empty_like(scales)] if is_affine else [codes, scales]


@operator(
    f"dequantize(Tensor w_q, Tensor scales, Tensor? biases=None, {_FORMAT}, "
    "str dtype='float32') -> Tensor"
)
def _dequantize(w_q: Tensor, scales: Tensor, _b: Any, *form: Any) -> Tensor:
    *rows, groups = scales.shape
    columns = _core.dequantized_columns(int(w_q.shape[-1]), int(groups), *form[:3])
    return w_q.new_empty((*rows, columns), dtype=getattr(torch, form[-1]))


@operator(
    "route(Tensor logits, Tensor? bias, int top_k, str scoring='softmax', bool normalize=True, "
    "int groups=1, int top_groups=1, float scale=1.0) -> (Tensor, Tensor)"
)
def _route(logits: Tensor, _bias: Any, top_k: int, *_: Any) -> tuple[Tensor, Tensor]:
    shape = (*logits.shape[:-1], top_k)
    return logits.new_empty(shape, dtype=torch.int32), logits.new_empty(shape, dtype=torch.float32)


_LAYER = f"Tensor x, Tensor indices, Tensor? scores, {_PACKED}, Tensor? expert_map"


@operator(f"switch_glu({_LAYER}=None) -> Tensor")
def _switch_glu(x: Tensor, indices: Tensor, scores: Tensor | None, *_: Any) -> Tensor:
    return x.new_empty((*indices.shape, x.shape[-1]) if scores is None else x.shape)


def _refuse_gradients(*arguments: Any) -> None:
    """Autograd takes no formula for an operator that writes an argument, and would pass it over."""
    if torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in arguments):
        raise RuntimeError(
            "a call with out has no backward pass: detach its tensors, or use torch.no_grad()"
        )


def _switch_glu_out(*arguments: Any) -> None:
    _refuse_gradients(*arguments)
    _core.switch_glu_out(*arguments)


library.define(f"switch_glu_out({_LAYER}, Tensor(a!) out) -> ()")
library.impl("switch_glu_out", _switch_glu_out, "CompositeExplicitAutograd")
torch.library.register_fake("switchglu::switch_glu_out", _refuse_gradients, lib=library)


@operator(f"moe_block(Tensor x, {_PACKED}) -> Tensor")
def _moe_block(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


@operator(f"moe_block_route(Tensor x, {_PACKED}) -> (Tensor, Tensor)")
def _moe_block_route(x: Tensor, _packed: Tensor, layout: str) -> Any:
    return _route(x, None, _core.top_k_of(layout))
