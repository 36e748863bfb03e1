"""PyTorch tensors as an `_arrays.Library`.

Memory comes from PyTorch's allocator, which orders its reuse on the current stream and gives a
CUDA graph a pool of its own. So a copy or a workspace may be dropped as soon as the kernels are
launched.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from ._arrays import View

# The public way builds a Stream object on each call, which takes longer than launching a kernel.
_current_stream: Callable[[int], int] = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda gpu: torch.cuda.current_stream(gpu).cuda_stream
)


@functools.cache
def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def view(name: str, value: torch.Tensor, conversions: Mapping[str, str]) -> View:
    if not (value.is_cuda or value.is_cpu):
        raise ValueError(f"{name} is on {value.device}: expected cpu or cuda")
    if value.layout is not torch.strided or value.is_nested:
        raise ValueError(f"{name} is sparse or nested: expected a dense tensor")
    if value.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            f"{name} requires grad, but this has no backward pass: "
            "call it under torch.no_grad(), or detach the tensor"
        )
    if converted := conversions.get(_name_of(value.dtype)):
        value = value.to(getattr(torch, converted))
    if not value.is_contiguous() or value.data_ptr() % value.itemsize:
        value = value.clone(memory_format=torch.contiguous_format)
    return value.data_ptr(), _name_of(value.dtype), value.shape, value.get_device(), value


def to_host(value: torch.Tensor) -> torch.Tensor:
    # A meta tensor has nothing to copy, and `view` refuses it by name.
    return value if value.is_meta else value.detach().cpu()


def beside(like: View, view: View) -> View:
    _, _, _, gpu, model = like
    if gpu < 0:
        return view
    _, dtype, shape, _, array = view
    # As bytes, since PyTorch cannot read NumPy's bfloat16.
    copy = torch.tensor(array.reshape(-1).view("uint8"), device=model.device)
    return copy.data_ptr(), dtype, shape, gpu, copy


def empty(like: View, shape: tuple[int, ...], dtype: str | None = None) -> View:
    _, own, _, gpu, model = like
    tensor = (
        model.new_empty(shape, dtype=getattr(torch, dtype)) if dtype else model.new_empty(shape)
    )
    return tensor.data_ptr(), dtype or own, shape, gpu, tensor


def scratch(like: View, size: int) -> View:
    _, _, _, gpu, model = like
    tensor = model.new_empty(size, dtype=torch.uint8)
    return tensor.data_ptr(), "uint8", (size,), gpu, tensor


def stream(like: View) -> int:
    _, _, _, gpu, _ = like
    return 0 if gpu < 0 else _current_stream(gpu)
