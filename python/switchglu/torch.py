"""Importing this registers the gated activations as `torch.ops.switchglu`, for autograd and
torch.compile. The package's own functions import it when they need it."""

from __future__ import annotations

from typing import Any

import torch

from . import _gating

__all__ = ["gated_activation", "gated_activation_backward"]

_SETTINGS = "str activation, float alpha, float limit, bool interleaved"
_library = torch.library.Library("switchglu", "FRAGMENT")
_library.define(f"gated_activation(Tensor gate_up, {_SETTINGS}) -> Tensor")
_library.define(
    f"gated_activation_backward(Tensor gate_up, Tensor y_gradient, {_SETTINGS}) -> Tensor"
)
gated_activation = torch.ops.switchglu.gated_activation.default
gated_activation_backward = torch.ops.switchglu.gated_activation_backward.default


def _forward(gate_up: torch.Tensor, *settings: Any) -> torch.Tensor:
    return _gating.compute(gate_up.detach(), None, *settings)


def _backward(gate_up: torch.Tensor, y_gradient: torch.Tensor, *settings: Any) -> torch.Tensor:
    return _gating.compute(gate_up.detach(), y_gradient.detach(), *settings)


def _fake_forward(gate_up: torch.Tensor, *_settings: Any) -> torch.Tensor:
    return gate_up.new_empty(_gating.y_shape(gate_up.shape))


def _fake_backward(gate_up: torch.Tensor, *_rest: Any) -> torch.Tensor:
    return gate_up.new_empty(gate_up.shape)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    gate_up, *ctx.settings = inputs
    ctx.save_for_backward(gate_up)


def _differentiate(ctx: Any, y_gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    gradient = gated_activation_backward(*ctx.saved_tensors, y_gradient, *ctx.settings)
    return gradient, *[None] * len(ctx.settings)


def _refuse_second_order(*_arguments: Any) -> None:
    raise RuntimeError("switchglu's gated activations have no second derivative")


_library.impl(gated_activation, _forward, "CompositeExplicitAutograd")
_library.impl(gated_activation_backward, _backward, "CompositeExplicitAutograd")
torch.library.register_fake(gated_activation, _fake_forward, lib=_library)
torch.library.register_fake(gated_activation_backward, _fake_backward, lib=_library)
torch.library.register_autograd(
    gated_activation, _differentiate, setup_context=_remember, lib=_library
)
torch.library.register_autograd(gated_activation_backward, _refuse_second_order, lib=_library)
