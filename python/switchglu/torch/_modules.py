"""The layer and the block as `nn.Module`s."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from .. import _block, _core, _layer
from .._dispatch import call
from .._loaded import Keywords, Loaded, load_options

if TYPE_CHECKING:
    from typing_extensions import Self


def check_stays(fn: Callable[[torch.Tensor], torch.Tensor], device: object) -> None:
    """Refuses what `Module._apply` is given if it would move a tensor off `device`."""
    probe = torch.empty(0, dtype=torch.uint8, device=device)
    if (target := fn(probe).device) != probe.device:
        raise ValueError(
            f"the weights are packed for {device}, and cannot move to {target}: "
            "choose the device when loading them"
        )


def settle_device(device: object) -> str:
    """As in PyTorch, a number is a GPU and "cuda" is the current one."""
    if str(device) == "cuda" and torch.cuda.is_available():
        device = torch.cuda.current_device()
    return f"cuda:{device}" if isinstance(device, int) else str(device)


class _Packed(torch.nn.Module):  # type: ignore[misc]
    """Keeps the repacked weights in a buffer from PyTorch's allocator.

    Their layout belongs to one device and one release, so they are not part of a `state_dict`.
    """

    _share: range | None = None  # The `experts` that it was loaded with.

    def __init__(self, inner: _core.Layer | _core.Block, packed: torch.Tensor = None) -> None:
        torch.nn.Module.__init__(self)
        super(torch.nn.Module, self).__init__(inner)
        self.register_buffer("packed", packed, persistent=False)
        self.layout = inner.add_layout()

    @classmethod
    def _make(cls, build: Callable[[_core.LoadOptions], Any], keywords: Keywords) -> Self:
        options = load_options(
            **keywords | {"device": settle_device(keywords.get("device", "cpu"))}
        )
        device, buffers = options.device, []

        def allocate(size: int) -> int:
            buffers.append(torch.empty(size, dtype=torch.uint8, device=device))
            if buffers[0].is_cuda:
                # Work on this stream may still use the memory, and packing has a stream of its own.
                torch.cuda.current_stream(device).synchronize()
            return int(buffers[0].data_ptr())

        options.set_allocator(allocate)
        inner = build(options)
        module = cls(inner, *buffers)
        module._share = keywords.get("experts")
        return module

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        """Casts and `to_empty` leave the weights as they are."""
        check_stays(fn, self.packed.device)
        return self

    __repr__ = Loaded.__repr__


class SwitchGLU(_Packed, _layer.SwitchGLU):
    """`switchglu.SwitchGLU` as a module, which torch.compile takes as one operator."""

    def forward(self, x: torch.Tensor, indices: Any, scores: Any = None) -> torch.Tensor:
        # `self.packed` is a slower way to say the same.
        return call("switch_glu", x, indices, scores, self._buffers["packed"], self.layout)


class MoeBlock(_Packed, _block.MoeBlock):
    """`switchglu.MoeBlock` as a module, which torch.compile takes as one operator."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return call("moe_block", x, self._buffers["packed"], self.layout)

    def route(self, x: Any) -> tuple[Any, Any]:
        indices, scores = call("moe_block_route", x, self._buffers["packed"], self.layout)
        return indices, scores
