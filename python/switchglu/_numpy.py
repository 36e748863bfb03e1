"""NumPy arrays, and whatever NumPy can make one of, as an `_arrays.Library`."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ._view import View


@functools.cache
def _name_of(dtype: np.dtype[Any]) -> str:
    """NumPy takes microseconds to spell a type's name."""
    return dtype.name


def view(name: str, value: ArrayLike, conversions: Mapping[str, str]) -> View:
    try:
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} is not an array: {error}") from error
    if converted := conversions.get(_name_of(array.dtype)):
        array = array.astype(converted, order="C")
    elif not (array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    return array.ctypes.data, _name_of(array.dtype), array.shape, -1, array


def to_host(value: ArrayLike) -> ArrayLike:
    return value


def beside(like: object, view: View) -> View:
    return view


def empty(like: object, shape: list[int], dtype: str) -> Any:
    try:
        return np.empty(shape, dtype)
    except TypeError as error:
        # A type need not be registered under its name.
        if isinstance(like, np.ndarray) and _name_of(like.dtype) == dtype:
            return np.empty(shape, like.dtype)
        raise ValueError(f"NumPy has no {dtype} until ml_dtypes is imported") from error
