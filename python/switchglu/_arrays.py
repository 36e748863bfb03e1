"""What the layer needs from an array library, and how it tells which one an array is from."""

import functools
import sys
from collections.abc import Mapping
from typing import Any, Protocol, TypeAlias

from . import _numpy

View: TypeAlias = tuple[int, str, tuple[int, ...], int, Any]
"""Contiguous, aligned, native-endian elements: address, type, shape, GPU or -1, and their owner."""

AS_IT_IS: Mapping[str, str] = {}
"""No conversions."""


class Library(Protocol):
    """Met by the modules `_numpy` and `_torch`. `like` is a view that the module made."""

    def view(self, name: str, value: Any, conversions: Mapping[str, str]) -> View:
        """Copies only if the layout, or an entry of `conversions` for its type, demands it."""

    def to_host(self, value: Any) -> Any:
        """The value in host memory, without any gradient."""

    def beside(self, like: View, view: View) -> View:
        """A view of a NumPy array, moved to `like`'s device."""

    def empty(self, like: View, shape: tuple[int, ...], dtype: str | None = None) -> View:
        """A new array on `like`'s device, and of its type unless `dtype` names another."""

    def scratch(self, like: View, size: int) -> View:
        """`size` bytes on `like`'s device."""

    def stream(self, like: View) -> int:
        """The `cudaStream_t` that work on `like`'s device goes to, or 0 on the CPU."""


def library_of(value: object) -> Library:
    """Whatever is not a PyTorch tensor is left to NumPy."""
    # Nobody can hold a tensor without having imported PyTorch, so it is never imported here.
    torch = sys.modules.get("torch")
    return _pytorch() if torch is not None and isinstance(value, torch.Tensor) else _numpy


@functools.cache
def _pytorch() -> Library:
    from . import _torch

    return _torch
