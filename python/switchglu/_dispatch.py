"""Sends a call straight to the extension, or through PyTorch's dispatcher.

The dispatcher costs microseconds, so only what needs it goes that way.
"""

import copy
import sys
from typing import Any

import numpy as np

from . import _core


def call(name: str, *arguments: Any) -> Any:
    """Runs the operator `name`, which takes the same arguments in `_core` and `torch.ops`."""
    torch: Any = sys.modules.get("torch")
    if torch is not None and torch.compiler.is_dynamo_compiling():
        is_watched = isinstance(arguments[0], torch.Tensor)
    else:
        is_watched = _core.is_watched(arguments)
    if not is_watched:
        return getattr(_core, name)(*arguments)
    from .torch import _operators  # noqa: F401

    for value in arguments if torch.autograd.forward_ad._current_level >= 0 else ():
        is_tensor = isinstance(value, torch.Tensor)
        if is_tensor and torch.autograd.forward_ad.unpack_dual(value).tangent is not None:
            raise RuntimeError(f"switchglu.{name} has no forward-mode derivative")
    device = arguments[0].device
    tensors = [
        torch.as_tensor(copy.copy(value), device=device)
        if isinstance(value, (list, tuple, np.ndarray))
        else value
        for value in arguments
    ]
    return getattr(torch.ops.switchglu, name).default(*tensors)
