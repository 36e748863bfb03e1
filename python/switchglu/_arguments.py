"""Readers of the arguments that are not arrays."""

import numpy as np


def whole(name: str, value: object, width: int = 32) -> int:
    if isinstance(value, int | float | np.integer) and value % 1 == 0:
        number = int(value)
        if abs(number) < 2 ** (width - 1):
            return number
    raise ValueError(f"{name} is {value!r}: expected a whole number below 2**{width - 1}")


def dtype_name(dtype: object) -> str:
    """Of a name, or of a NumPy or PyTorch type."""
    name = np.dtype(dtype).name if isinstance(dtype, type | np.dtype) else str(dtype)
    return name.removeprefix("torch.")
