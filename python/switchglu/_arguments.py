"""Readers of the arguments that are not arrays."""

import json
import re
from collections.abc import Mapping

import numpy as np


def to_int(name: str, value: object, width: int = 32) -> int:
    if isinstance(value, (int, float, np.integer)) and value % 1 == 0:
        number = int(value)
        if abs(number) < 2 ** (width - 1):
            return number
    raise ValueError(f"{name} is {value!r}: expected a whole number below 2**{width - 1}")


def to_bytes(name: str, value: object) -> int | None:
    """Of None, a number of bytes, or a size such as "12GiB" or "7.5 GB"."""
    if value is None or (isinstance(value, (int, np.integer)) and 0 < value < 2**63):
        return None if value is None else int(value)
    size = re.fullmatch(r"(\d{1,6}(?:\.\d+)?) ?([kmgt])(i?)b", str(value).strip().lower())
    if size is None or float(size[1]) == 0:
        raise ValueError(f"{name} is {value!r}: expected a size such as 12GiB or 7500MB")
    return int(float(size[1]) * (1024 if size[3] else 1000) ** ("kmgt".index(size[2]) + 1))


def dtype_name(dtype: object) -> str:
    """Of a name, or of a NumPy or PyTorch type."""
    name = np.dtype(dtype).name if isinstance(dtype, (type, np.dtype)) else str(dtype)
    return name.removeprefix("torch.")


def text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{name} is {value!r}: expected a string")
    return value


def json_object(name: str, value: object) -> str:
    """Returns the JSON text of a mapping, or of a transformers configuration with `to_dict`."""

    def plain(item: object) -> object:
        if isinstance(item, Mapping):
            return dict(item)
        return item.item() if isinstance(item, np.generic) else str(item)

    settings = value.to_dict() if hasattr(value, "to_dict") else value
    if not isinstance(settings, Mapping):
        raise ValueError(f"{name} is a {type(value).__name__}: expected a dict")
    return json.dumps(settings, default=plain)


def quantization(
    group_size: int | None, bits: int | None, mode: str, global_scale: float | None
) -> tuple[int | None, int | None, str, float | None]:
    return (
        None if group_size is None else to_int("group_size", group_size),
        None if bits is None else to_int("bits", bits),
        str(mode),
        None if global_scale is None else float(global_scale),
    )
