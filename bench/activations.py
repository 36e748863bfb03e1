"""`python -m bench.activations`: clipped SwiGLU beside eager PyTorch, torch.compile and a copy.

On a GPU it also times the Triton kernel that other devices take.
"""

import argparse
import functools
import math
from collections.abc import Callable

import torch

import switchglu
from switchglu import _core
from switchglu.cli.options import choose_device

from .peers.timing import Run
from .timing import time_in_turns

SHAPES = [
    (1, 8192),
    (128, 8192),
    (1024, 8192),
    (8192, 8192),
    (1, 4096, 24576),
    (1, 8192, 24576),
    (4, 4096, 24576),
]
COLD_BYTES = 1 << 28
"""A sample's calls each have their own input, until those hold this much."""
MAX_CALLS = 64

Operator = Callable[[torch.Tensor], torch.Tensor]


def eager(gate_up: torch.Tensor) -> torch.Tensor:
    gate, up = gate_up.chunk(2, -1)
    gate = gate.clamp(max=7)
    return (up.clamp(-7, 7) + 1) * gate * torch.sigmoid(1.702 * gate)


def copy(gate_up: torch.Tensor) -> torch.Tensor:
    """Reads and writes as many bytes, together, as the activation does."""
    return gate_up.view(-1)[: gate_up.numel() * 3 // 4].clone()


def in_triton(gate_up: torch.Tensor) -> torch.Tensor:
    from switchglu import _triton

    return _triton.gated_activation(gate_up, "clipped_swiglu", 1.702, 7.0, False)


def arms_on(device: str) -> dict[str, Operator]:
    return {
        "switchglu": switchglu.clipped_swiglu,
        **({} if device == "cpu" else {"Triton": in_triton}),
        "torch.compile": torch.compile(eager, dynamic=False),
        "Eager": eager,
        "Copy": copy,
    }


def measure(shape: tuple[int, ...], dtype: str, device: str, seconds: float) -> dict[str, float]:
    """Each arm's microseconds for one call."""
    element = getattr(torch, dtype)
    calls = min(math.ceil(COLD_BYTES / (math.prod(shape) * element.itemsize)), MAX_CALLS)
    inputs = [torch.randn(shape, dtype=element, device=device).mul_(4) for _ in range(calls)]
    torch.compiler.reset()
    arms = arms_on(device)
    runs = {name: Run([functools.partial(arm, x) for x in inputs]) for name, arm in arms.items()}
    times = time_in_turns(list(runs.values()), seconds)

    expected = eager(inputs[-1].flatten(0, -2)[-64:].double())
    for name in arms.keys() - {"Copy"}:
        error = (runs[name].output.flatten(0, -2)[-64:] - expected).norm() / expected.norm()
        if not error < _core.error_bound(dtype):
            raise RuntimeError(f"{name} is off by {error:.1e} for {shape} in {dtype}")
    return {name: time.median / calls * 1e6 for name, time in zip(arms, times, strict=True)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.activations", description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], help="the GPU if there is one")
    parser.add_argument("--seconds", type=float, default=0.3, help="of timed work for each row")
    arguments = parser.parse_args()
    device = choose_device(arguments.device)
    names = arms_on(device).keys()
    print(f"| Input, in µs | Type | {' | '.join(names)} |")
    print("| --- | --- |" + " ---: |" * len(names))
    for dtype in ("float32", "float16", "bfloat16"):
        for shape in SHAPES:
            times = measure(shape, dtype, device, arguments.seconds).values()
            cells = " | ".join(f"{time:,.2f}" for time in times)
            print(f"| {shape} | {dtype} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
