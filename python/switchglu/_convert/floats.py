"""A checkpoint's floating-point types. NumPy alone has no bfloat16, so that is held as its bits."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float32]

# NumPy names an opaque type by its class and its bits, and the extension goes by that name.
_BFLOAT16 = np.dtype((type("bfloat", (np.void,), {}), 2))
_LEAST_OVERFLOW = {"float32": np.inf, "float16": 65520.0, "bfloat16": 2.0**128 - 2.0**119}


def narrow(values: Floats, dtype: str) -> NDArray[Any]:
    """Rounds to the nearest, and ties to even."""
    if values.size and not float(np.abs(values).max()) < _LEAST_OVERFLOW[dtype]:
        raise ValueError(f"it has a value that is not finite as {dtype}")
    if dtype != "bfloat16":
        return values.astype(dtype, copy=False)
    bits = values.view(np.uint32)
    return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype(np.uint16).view(_BFLOAT16)
