"""PyTorch tensors as an `_arrays.Library`.

Memory comes from PyTorch's allocator, which orders its reuse on the current stream and gives a
CUDA graph a pool of its own. So a copy or a workspace may be dropped as soon as the kernels are
launched.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping

import torch

from ._view import View


@functools.cache
def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def view(name: str, value: torch.Tensor, conversions: Mapping[str, str]) -> View:
    if not (value.is_cuda or value.is_cpu):
        raise ValueError(f"{name} is on {value.device}: expected cpu or cuda")
    if value.layout is not torch.strided or value.is_nested:
        raise ValueError(f"{name} is sparse or nested: expected a dense tensor")
    if converted := conversions.get(_name_of(value.dtype)):
        value = value.to(getattr(torch, converted))
    if not value.is_contiguous() or value.data_ptr() % value.itemsize or value.is_neg():
        value = value.clone(memory_format=torch.contiguous_format)
    return value.data_ptr(), _name_of(value.dtype), value.shape, value.get_device(), value


def to_host(value: torch.Tensor) -> torch.Tensor:
    # A meta tensor has nothing to copy, and `view` refuses it by name.
    return value if value.is_meta else value.detach().cpu()


def beside(like: torch.Tensor, view: View) -> View:
    if not like.is_cuda:
        return view
    _, dtype, shape, _, array = view
    # As bytes, since PyTorch cannot read NumPy's bfloat16.
    copy = torch.tensor(array.reshape(-1).view("uint8"), device=like.device)
    return copy.data_ptr(), dtype, shape, like.get_device(), copy


def empty(like: torch.Tensor, shape: list[int], dtype: str) -> torch.Tensor:
    return like.new_empty(shape, dtype=getattr(torch, dtype))
