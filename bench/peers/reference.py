"""The layer in float64, and an output's distance from it."""

from typing import Any

import torch

from .weights import Matrices, Weights
from .workload import Inputs

SWIGLU_ALPHA = 1.702
SWIGLU_LIMIT = 7.0


def activate(activation: str, gate_up: torch.Tensor) -> torch.Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    if activation == "swiglu":
        return torch.nn.functional.silu(gate) * up
    gate, up = gate.clamp(max=SWIGLU_LIMIT), up.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT)
    return gate * torch.sigmoid(SWIGLU_ALPHA * gate) * (up + 1)


def expected_output(weights: Weights[Any], inputs: Inputs) -> torch.Tensor:
    x = inputs.x.double()
    y = torch.zeros_like(x)
    for expert in inputs.ids.unique().tolist():
        tokens, slots = torch.where(inputs.ids == expert)
        hidden = activate(weights.shape.activation, _project(weights.gate_up, expert, x[tokens]))
        rows = _project(weights.down, expert, hidden)
        y.index_add_(0, tokens, rows * inputs.scores[tokens, slots, None])
    return y


def relative_errors(actual: torch.Tensor, expected: torch.Tensor) -> tuple[float, float]:
    """Relative L2 over the batch, and over its worst token, which a large batch would hide."""
    if actual.shape != expected.shape:
        raise ValueError(f"the output is {list(actual.shape)}: expected {list(expected.shape)}")
    errors, sizes = (actual - expected).norm(dim=1), expected.norm(dim=1)
    return float(errors.norm() / sizes.norm()), float((errors / sizes).max())


def _project(projection: Matrices, expert: int, x: torch.Tensor) -> torch.Tensor:
    y = x @ projection.matrix(expert).T
    return y if projection.bias is None else y + projection.bias[expert]
