"""Arrays of NumPy and PyTorch, for the extension, which calls `view`, `empty` and `stream`.

Memory for tensors comes from PyTorch's allocator, which orders its reuse on the current stream and
gives a CUDA graph a pool of its own. So a copy or a workspace may be dropped as soon as the kernels
are launched.
"""

import functools
import sys
from collections.abc import Mapping
from typing import Any, TypeAlias

import ml_dtypes  # noqa: F401  (It gives NumPy bfloat16.)
import numpy as np

View: TypeAlias = tuple[int, str, tuple[int, ...], int, Any]
"""Contiguous, aligned, native-endian elements: address, type, shape, GPU or -1, and their owner."""

# These are indexed by the extension's `Arrays::Role`: values, indices, scores and an output.
_CONVERSIONS: tuple[Mapping[str, str], ...] = (
    {},
    dict.fromkeys(["int8", "int16", "uint8", "uint16"], "int32"),
    dict.fromkeys(["float64", "int32", "int64"], "float32"),
    {},
)
_OUTPUT = 3


def view(name: str, value: Any, role: int, leader: Any) -> View:
    """Copies only if the layout or the type demands it.

    Indices and scores in a list or NumPy array follow `leader` to its device. A tensor stays, lest
    a copy go unnoticed.
    """
    if role == _OUTPUT:
        return _view_output(name, value)
    if is_tensor(value):
        return _view_tensor(name, value, _CONVERSIONS[role])
    array = _to_array(name, value, _CONVERSIONS[role])
    if not (role and is_tensor(leader) and leader.is_cuda):
        return array.ctypes.data, _name_of(array.dtype), array.shape, -1, array
    # It goes as bytes, since PyTorch cannot read NumPy's bfloat16.
    copy = sys.modules["torch"].tensor(array.reshape(-1).view("uint8"), device=leader.device)
    return copy.data_ptr(), _name_of(array.dtype), array.shape, leader.get_device(), copy


def empty(like: Any, shape: list[int], dtype: str) -> Any:
    """Returns a new array of `like`'s library, on its device."""
    if is_tensor(like):
        return like.new_empty(shape, dtype=getattr(sys.modules["torch"], dtype))
    return np.empty(shape, dtype)


def stream(like: Any) -> int:
    """Returns the `cudaStream_t` that work on a CUDA tensor goes to."""
    handle: int = sys.modules["torch"].cuda.current_stream(like.device).cuda_stream
    return handle


def is_on(value: Any, device: str) -> bool:
    return is_tensor(value) and str(value.device) == device


def to_host(value: Any) -> Any:
    """Returns the value without any gradient, in host memory."""
    # A meta tensor has nothing to copy, and `view` refuses it by name.
    if not is_tensor(value) or value.is_meta:
        return value
    return value.detach().cpu()


def is_tensor(value: object) -> bool:
    # Nobody can hold a tensor without having imported PyTorch, so it is never imported here.
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


@functools.cache
def _name_of(dtype: Any) -> str:
    """NumPy takes microseconds to spell a type's name."""
    return dtype.name if isinstance(dtype, np.dtype) else str(dtype).removeprefix("torch.")


def _to_array(name: str, value: Any, conversions: Mapping[str, str]) -> Any:
    try:
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} is not an array: {error}") from error
    if converted := conversions.get(_name_of(array.dtype)):
        return array.astype(converted, order="C")
    if array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative:
        return array
    return array.astype(array.dtype.newbyteorder("="), order="C")


def _view_output(name: str, value: Any) -> View:
    if not (is_tensor(value) or isinstance(value, np.ndarray)):
        raise ValueError(f"{name} is a {type(value).__name__}: expected an array or a tensor")
    if isinstance(value, np.ndarray) and not value.flags.writeable:
        raise ValueError(f"{name} is read-only")
    fields = view(name, value, 0, None)
    if fields[0] != (value.data_ptr() if is_tensor(value) else value.ctypes.data):
        raise ValueError(
            f"{name} cannot be written in place: expected contiguous, aligned elements"
        )
    return fields


def _view_tensor(name: str, value: Any, conversions: Mapping[str, str]) -> View:
    if not (value.is_cuda or value.is_cpu):
        raise ValueError(f"{name} is on {value.device}: expected cpu or cuda")
    value = dense_tensor(name, value, conversions.get(_name_of(value.dtype)))
    return value.data_ptr(), _name_of(value.dtype), value.shape, value.get_device(), value


def dense_tensor(name: str, value: Any, dtype: str | None = None) -> Any:
    """Returns the tensor with contiguous, aligned elements, converted to any `dtype`."""
    torch = sys.modules["torch"]
    if value.layout is not torch.strided or value.is_nested:
        raise ValueError(f"{name} is sparse or nested: expected a dense tensor")
    if dtype:
        value = value.to(getattr(torch, dtype))
    if not value.is_contiguous() or value.data_ptr() % value.itemsize or value.is_neg():
        value = value.clone(memory_format=torch.contiguous_format)
    return value
