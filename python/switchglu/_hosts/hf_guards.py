"""Refuses, before it begins, to save or move a model whose experts could not follow."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from transformers import PreTrainedModel

from ..torch._modules import check_stays
from .hf_quantizer import Quantizer, Settings

_ANCHOR = "switchglu_anchor"


class Anchor(torch.nn.Module):  # type: ignore[misc]
    """A model's first child, which is the first to hear of a move."""

    def __init__(self) -> None:
        super().__init__()
        self.devices: set[str] = set()

    def _apply(self, fn: Callable[[Any], Any], recurse: bool = True) -> Any:
        for device in self.devices:
            check_stays(fn, device)
        return self


def guard(model: Any, name: str, device: str) -> None:
    """Each model on the way to the module `name` can be saved or moved by itself."""
    steps = name.split(".")
    for depth in range(len(steps)):
        owner = model.get_submodule(".".join(steps[:depth]))
        if not isinstance(owner, PreTrainedModel):
            continue
        previous = getattr(owner, "hf_quantizer", None)
        owner.hf_quantizer = Quantizer(Settings(), pre_quantized=False)
        owner.hf_quantizer.is_compileable = previous is None or previous.is_compileable
        owner._modules = {_ANCHOR: Anchor().train(owner.training), **owner._modules}
        owner._modules[_ANCHOR].devices.add(device)
