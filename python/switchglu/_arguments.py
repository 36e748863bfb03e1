"""Readers of the arguments that are not arrays."""

import numpy as np


def to_int(name: str, value: object, width: int = 32) -> int:
    if isinstance(value, (int, float, np.integer)) and value % 1 == 0:
        number = int(value)
        if abs(number) < 2 ** (width - 1):
            return number
    raise ValueError(f"{name} is {value!r}: expected a whole number below 2**{width - 1}")


def dtype_name(dtype: object) -> str:
    """Of a name, or of a NumPy or PyTorch type."""
    name = np.dtype(dtype).name if isinstance(dtype, (type, np.dtype)) else str(dtype)
    return name.removeprefix("torch.")


def text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{name} is {value!r}: expected a string")
    return value


def quantization(
    group_size: int | None, bits: int | None, mode: str, global_scale: float | None
) -> tuple[int | None, int | None, str, float | None]:
    return (
        None if group_size is None else to_int("group_size", group_size),
        None if bits is None else to_int("bits", bits),
        str(mode),
        None if global_scale is None else float(global_scale),
    )
