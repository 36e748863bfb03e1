"""The call of a gated activation's kernel, for the functions and for PyTorch's operators."""

from typing import Any

from . import _core
from ._arrays import AS_IT_IS, library_of


def y_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The library refuses a shape that has no halves."""
    return (*shape[:-1], shape[-1] // 2) if shape else ()


def compute(
    gate_up: Any, y_gradient: Any, activation: str, alpha: float, limit: float, interleaved: bool
) -> Any:
    """y, or with `y_gradient` the gradient of `gate_up`."""
    library = library_of(gate_up)
    view = library.view("gate_up", gate_up, AS_IT_IS)
    gradient = None if y_gradient is None else library.view("y_gradient", y_gradient, AS_IT_IS)
    out = library.empty(view, y_shape(view[2]) if gradient is None else view[2])
    _core.gate(activation, alpha, limit, interleaved, view, gradient, out, library.stream(view))
    return out[-1]
