"""How a patched experts module appears in its model's `state_dict`.

Unquantized experts appear as transformers itself holds them, so patched and unpatched models load
each other's `state_dict`. Quantized experts appear in the layer's own layout, directly under the
module's name.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedModel

from ..._layers import Keywords
from ...torch import SwitchGLU
from ...torch._modules import Packed, Tensors

CHILD = "switchglu"
"""The layer's name inside the experts module."""


@dataclass(frozen=True)
class StockLayout:
    """Converts between transformers' stacks, like `gate_up_proj`, and the layer's projections."""

    is_transposed: bool
    is_concatenated: bool
    has_gate: bool = True

    @classmethod
    def of(cls, module: Any) -> StockLayout:
        return cls(module.is_transposed, module.is_concatenated, module.has_gate)

    def split(self, stock: Tensors) -> Tensors:
        """The results are views."""
        tensors = {}
        for key, parameter in stock.items():
            name, tensor = key.removesuffix("_bias"), parameter.detach()
            suffix = "weight" if name == key else "bias"
            if self.is_transposed and suffix == "weight":
                tensor = tensor.mT
            if name == "gate_up_proj":
                halves = (
                    tensor.chunk(2, 1)
                    if self.is_concatenated
                    else (tensor[:, ::2], tensor[:, 1::2])
                )
                tensors[f"gate_proj.{suffix}"], tensors[f"up_proj.{suffix}"] = halves
            else:
                tensors[f"{name}.{suffix}"] = tensor
        return tensors

    def join(self, tensors: Tensors) -> Tensors:
        stock: Tensors = {}
        for suffix, ending in {"weight": "", "bias": "_bias"}.items():
            if f"down_proj.{suffix}" not in tensors:
                continue
            first, up = "up_proj", tensors[f"up_proj.{suffix}"]
            if self.has_gate:
                halves = torch.stack(
                    [tensors[f"gate_proj.{suffix}"], up], 1 if self.is_concatenated else 2
                )
                first, up = "gate_up_proj", halves.flatten(1, 2)
            for name, tensor in {first: up, "down_proj": tensors[f"down_proj.{suffix}"]}.items():
                if suffix == "bias":
                    tensor = _narrowed(tensor, stock[name].dtype)
                elif self.is_transposed:
                    tensor = tensor.mT.contiguous()
                stock[name + ending] = tensor
        return stock


class Experts(SwitchGLU):
    """The layer of a patched module. Its keys leave out its own name, `CHILD`.

    Args:
        layer: Its buffer is taken over.
        stock: None if the experts are quantized, so that transformers could not hold them.
    """

    def __init__(self, layer: SwitchGLU, stock: StockLayout | None) -> None:
        super().__init__(layer._inner, layer.packed)
        self._act_bits = layer._act_bits
        self.stock = stock
        self.is_in_state_dict = True  # It is False while the parent holds a copy as parameters.

    def _unpack(self) -> Tensors:
        tensors = super()._unpack()
        return tensors if self.stock is None else self.stock.join(tensors)

    def _pack(self, tensors: Tensors, keywords: Keywords) -> Packed:
        return super()._pack(tensors if self.stock is None else self.stock.split(tensors), keywords)

    def _save_to_state_dict(self, destination: Tensors, prefix: str, keep_vars: bool) -> None:
        if self.is_in_state_dict:
            super()._save_to_state_dict(destination, prefix.removesuffix(f"{CHILD}."), keep_vars)

    def _load_from_state_dict(self, state_dict: Tensors, prefix: str, *rest: Any) -> None:
        outer = prefix.removesuffix(f"{CHILD}.")
        renamed = {outer + key.removeprefix(prefix): value for key, value in state_dict.items()}
        super()._load_from_state_dict(renamed, outer, *rest)


def is_patched(module: Any) -> bool:
    return isinstance(getattr(module, CHILD, None), Experts)


def _narrowed(bias: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The layer widens a bias to float32. This undoes that, unless it would change a value."""
    narrow = bias.to(dtype)
    return narrow if torch.equal(narrow.to(bias.dtype), bias) else bias


# Makes `save_pretrained` write a whole checkpoint, or fail before it touches a file.
#
# `patch` may be given one layer, which does not know its model, and transformers has no hook that
# tells a module of a save. So this module wraps two methods of `PreTrainedModel`. The wrappers
# do nothing for a model without patched experts.


_save_pretrained, _push_to_hub = PreTrainedModel.save_pretrained, PreTrainedModel.push_to_hub


def _modules_to_save(model: Any) -> list[Any]:
    """Refuses quantized experts, in whose place transformers would later load random ones."""
    if getattr(model, "_hf_peft_config_loaded", False):  # transformers saves only the adapter.
        return []
    modules = {name: module for name, module in model.named_modules() if is_patched(module)}
    for name, module in modules.items():
        if module.switchglu.stock is None:
            raise ValueError(
                f"{name} is quantized by switchglu and is not serializable in transformers' "
                "format: save the model's state_dict(), or write a checkpoint with "
                "`switchglu quantize`"
            )
    return [*modules.values()]


@functools.wraps(_save_pretrained)
def save_pretrained(model: Any, *arguments: Any, **keywords: Any) -> Any:
    # The experts are parameters again during the save, because some of transformers' conversions
    # to a family's published layout look them up in the model.
    modules = _modules_to_save(model)
    try:
        for module in modules:
            for name, tensor in module.switchglu._unpack().items():
                module.register_parameter(name, torch.nn.Parameter(tensor, requires_grad=False))
            module.switchglu.is_in_state_dict = False
        return _save_pretrained(model, *arguments, **keywords)
    finally:
        for module in modules:
            module._parameters.clear()
            module.switchglu.is_in_state_dict = True


@functools.wraps(_push_to_hub)
def push_to_hub(model: Any, *arguments: Any, **keywords: Any) -> Any:
    _modules_to_save(model)  # transformers creates the repository before it saves.
    return _push_to_hub(model, *arguments, **keywords)


PreTrainedModel.save_pretrained, PreTrainedModel.push_to_hub = save_pretrained, push_to_hub
