"""How a patched experts module appears in its model's `state_dict`, and so how it is saved.

Unquantized experts appear as transformers itself holds them, so patched and unpatched models load
each other's `state_dict`, and `save_pretrained` writes an ordinary checkpoint. Quantized experts
appear in the layer's own layout, directly under the module's name. transformers would load a
checkpoint of those with random experts, so `save_pretrained` refuses them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedModel

from .._loaded import Keywords
from ..torch import SwitchGLU
from ..torch._packed import Packed, Tensors
from .layers import PROJECTIONS

CHILD = "switchglu"
"""The layer's name inside the experts module."""


@dataclass(frozen=True)
class StockLayout:
    """Converts between transformers' fused `gate_up_proj` and the layer's three projections."""

    is_transposed: bool
    is_concatenated: bool

    @classmethod
    def of(cls, module: Any) -> StockLayout:
        return cls(module.is_transposed, module.is_concatenated)

    def split(self, stock: Tensors) -> Tensors:
        """The results are views."""
        tensors = {}
        for suffix, ending in {"weight": "", "bias": "_bias"}.items():
            if f"down_proj{ending}" not in stock:
                continue
            gate_up, down = (stock[f"{name}_proj{ending}"].detach() for name in ("gate_up", "down"))
            if self.is_transposed and suffix == "weight":
                gate_up, down = gate_up.mT, down.mT
            gate, up = (
                gate_up.chunk(2, 1) if self.is_concatenated else (gate_up[:, ::2], gate_up[:, 1::2])
            )
            for projection, tensor in zip(PROJECTIONS, (gate, up, down), strict=True):
                tensors[f"{projection}.{suffix}"] = tensor
        return tensors

    def join(self, tensors: Tensors) -> Tensors:
        stock: Tensors = {}
        for suffix, ending in {"weight": "", "bias": "_bias"}.items():
            if f"down_proj.{suffix}" not in tensors:
                continue
            gate, up, down = (tensors[f"{projection}.{suffix}"] for projection in PROJECTIONS)
            gate_up = torch.stack([gate, up], 1 if self.is_concatenated else 2).flatten(1, 2)
            for name, tensor in {"gate_up_proj": gate_up, "down_proj": down}.items():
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
        self.stock = stock

    def _unpack(self) -> Tensors:
        tensors = super()._unpack()
        return tensors if self.stock is None else self.stock.join(tensors)

    def _pack(self, tensors: Tensors, keywords: Keywords) -> Packed:
        return super()._pack(tensors if self.stock is None else self.stock.split(tensors), keywords)

    def _save_to_state_dict(self, destination: Tensors, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix.removesuffix(f"{CHILD}."), keep_vars)

    def _load_from_state_dict(self, state_dict: Tensors, prefix: str, *rest: Any) -> None:
        outer = prefix.removesuffix(f"{CHILD}.")
        renamed = {outer + key.removeprefix(prefix): value for key, value in state_dict.items()}
        super()._load_from_state_dict(renamed, outer, *rest)


def hand_keys_to_layer(module: Any, state_dict: Tensors, prefix: str, *_: Any) -> None:
    """A load pre-hook of the experts module. PyTorch gives a child only the keys under its name."""
    for key in [key for key in state_dict if key.startswith(prefix)]:
        state_dict[f"{prefix}{CHILD}.{key.removeprefix(prefix)}"] = state_dict.pop(key)


def _narrowed(bias: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The layer widens a bias to float32. This undoes that, unless it would change a value."""
    narrow = bias.to(dtype)
    return narrow if torch.equal(narrow.to(bias.dtype), bias) else bias


def _refusing_quantized_experts(save: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(save)
    def guarded(model: Any, *arguments: Any, **keywords: Any) -> Any:
        # With an adapter loaded, transformers saves only the adapter.
        if not getattr(model, "_hf_peft_config_loaded", False):
            for name, module in model.named_modules():
                if isinstance(module, Experts) and module.stock is None:
                    raise ValueError(
                        f"{name.removesuffix(f'.{CHILD}')} is quantized by switchglu and is not "
                        "serializable in transformers' format: save the model's state_dict(), or "
                        "write a checkpoint with `switchglu quantize`"
                    )
        return save(model, *arguments, **keywords)

    return guarded


# `patch` may be given one layer, which does not know its model, and transformers has no hook that
# tells a module of a save. So the guard is on the class, where it passes all other models through.
for _method in ("save_pretrained", "push_to_hub"):
    setattr(
        PreTrainedModel, _method, _refusing_quantized_experts(getattr(PreTrainedModel, _method))
    )
