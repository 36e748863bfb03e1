"""The layer and the block as `nn.Module`s."""

from __future__ import annotations

from typing import Any

import torch

from .. import _block, _layer
from .._dispatch import call
from .._loaded import Keywords
from ._packed import Packed, Tensors


class SwitchGLU(Packed, _layer.SwitchGLU):
    """`switchglu.SwitchGLU` as a module, which torch.compile takes as one operator."""

    def forward(self, x: torch.Tensor, indices: Any, scores: Any = None) -> torch.Tensor:
        # `self.packed` is a slower way to say the same.
        return call("switch_glu", x, indices, scores, self._buffers["packed"], self.layout)

    def _pack(self, tensors: Tensors, keywords: Keywords) -> Packed:
        return SwitchGLU.from_weights(tensors, "", **keywords)


class MoeBlock(Packed, _block.MoeBlock):
    """`switchglu.MoeBlock` as a module, which torch.compile takes as one operator."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return call("moe_block", x, self._buffers["packed"], self.layout)

    def route(self, x: Any) -> tuple[Any, Any]:
        indices, scores = call("moe_block_route", x, self._buffers["packed"], self.layout)
        return indices, scores

    def _pack(self, tensors: Tensors, keywords: Keywords) -> Packed:
        return MoeBlock.from_weights(tensors, "", self.rule, **keywords)
