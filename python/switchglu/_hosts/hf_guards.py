"""Refuses, before it begins, to move a model whose experts could not follow."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from transformers import PreTrainedModel

from ..torch._packed import check_stays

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


def guard_moves(model: Any, name: str, device: str) -> None:
    """Each model on the way to the module `name` can be moved by itself."""
    steps = name.split(".")
    for depth in range(len(steps)):
        owner = model.get_submodule(".".join(steps[:depth]))
        if isinstance(owner, PreTrainedModel):
            owner._modules = {_ANCHOR: Anchor().train(owner.training), **owner._modules}
            owner._modules[_ANCHOR].devices.add(device)
