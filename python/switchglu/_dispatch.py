"""Chooses what runs an operator: the extension, or Triton on a device that the extension lacks."""

import sys
from typing import Any

from . import _core
from ._arrays import is_tensor

_IN_TRITON = frozenset({"gated_activation", "gated_activation_backward"})


def needs_triton(tensor: Any) -> bool:
    """A meta tensor has no elements, and is left for the extension to refuse."""
    if tensor.is_cuda:
        # ROCm's tensors pass for CUDA's, in a build of PyTorch that has no CUDA.
        return sys.modules["torch"].version.cuda is None
    return not (tensor.is_cpu or tensor.is_meta)


def run(name: str, *arguments: Any) -> Any:
    """Runs the operator `name` for the device of its first argument."""
    first = arguments[0]
    if not (name in _IN_TRITON and is_tensor(first) and needs_triton(first)):
        return getattr(_core, name)(*arguments)
    try:
        import triton  # noqa: F401
    except ImportError as error:
        raise ImportError(
            f"gate_up is on {first.device}, where the activations need Triton: "
            "install it with that device's back end"
        ) from error
    from . import _triton

    return getattr(_triton, name)(*arguments)
