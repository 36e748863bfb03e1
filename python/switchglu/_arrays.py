"""Arrays of NumPy and PyTorch, for the extension: it calls `view`, `empty` and `stream`."""

import functools
import sys
from collections.abc import Mapping
from typing import Any, Protocol

from . import _numpy
from ._view import View

# By the extension's `Arrays::Role`: values, indices and scores.
_CONVERSIONS: tuple[Mapping[str, str], ...] = (
    {},
    dict.fromkeys(["int8", "int16", "uint8", "uint16"], "int32"),
    dict.fromkeys(["float64", "int32", "int64"], "float32"),
)


class Library(Protocol):
    """Met by the modules `_numpy` and `_torch`."""

    def view(self, name: str, value: Any, conversions: Mapping[str, str]) -> View:
        """Copies only if the layout, or an entry of `conversions` for its type, demands it."""

    def to_host(self, value: Any) -> Any:
        """The value in host memory, without any gradient."""

    def beside(self, like: Any, view: View) -> View:
        """A view of a NumPy array, moved to `like`'s device."""

    def empty(self, like: Any, shape: list[int], dtype: str) -> Any:
        """A new array on `like`'s device."""


def view(name: str, value: object, role: int, leader: object) -> View:
    """Indices and scores in a list or NumPy array follow `leader` to its device.

    A tensor stays, lest a copy go unnoticed.
    """
    own = library_of(value)
    viewed = own.view(name, value, _CONVERSIONS[role])
    return library_of(leader).beside(leader, viewed) if role and own is _numpy else viewed


def empty(like: object, shape: list[int], dtype: str) -> Any:
    return library_of(like).empty(like, shape, dtype)


def stream(like: Any) -> int:
    """The `cudaStream_t` that work on a CUDA tensor goes to."""
    handle: int = sys.modules["torch"].cuda.current_stream(like.device).cuda_stream
    return handle


def library_of(value: object) -> Library:
    """Whatever is not a PyTorch tensor is left to NumPy."""
    # Nobody can hold a tensor without having imported PyTorch, so it is never imported here.
    torch = sys.modules.get("torch")
    return _pytorch() if torch is not None and isinstance(value, torch.Tensor) else _numpy


@functools.cache
def _pytorch() -> Library:
    from . import _torch

    return _torch
