"""How an operator of the extension becomes one of `torch.ops.switchglu`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from .. import _core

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

        library.impl(name, completed(getattr(_core, name)), "CompositeExplicitAutograd")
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
