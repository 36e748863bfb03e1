"""What the benchmark asks of a library."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from ..weights import Weights
from ..workload import Inputs, Workload

Call = Callable[[], torch.Tensor]
"""The whole layer, as work on the current stream that a graph can capture. It returns y."""

Stage = Callable[[Inputs, int], Call]
"""Prepares a call on one copy of the weights. It is not timed, so it may do no more than put the
inputs into the form in which the arm's own router would have delivered them."""

Tensors = dict[str, torch.Tensor]

MAX_8_BIT_ERRORS = {"cpu": 4e-2, "cuda": 8e-2}
"""Relative L2 against float64 with 8-bit activations: int8 on a CPU, and E4M3 on a GPU."""


class TimedCalls(Protocol):
    def __call__(self) -> float:
        """Makes the calls, and returns the seconds that they took."""

    @property
    def output(self) -> torch.Tensor:
        """What the last of them gave."""


@dataclass(frozen=True)
class Arm:
    weights: Weights[Any]
    """The values that it holds, which the reference reads."""
    copies: int
    variants: Callable[[int], Mapping[str, Stage]]
    """The configurations worth trying for a number of tokens. The quickest right one counts."""
    max_error: float = 2e-2
    """Relative L2 against float64. A peer may round more often than switchglu's contract allows."""
    features: str | None = None
    """The instruction sets that it was built for."""
    own_timer: Callable[[Sequence[Call]], TimedCalls] | None = None
    """For a library whose calls no graph of PyTorch's can capture."""


def cold_copies(workload: Workload, gate_up: Tensors, down: Tensors) -> list[list[Tensors]]:
    """Enough copies of the two projections to keep them out of the caches."""
    layer = [gate_up, down]
    size = sum(tensor.nbytes for tensors in layer for tensor in tensors.values())
    return [layer] + [
        [{name: tensor.clone() for name, tensor in tensors.items()} for tensors in layer]
        for _ in range(workload.copies(size) - 1)
    ]
