"""`python -m bench.operators`: what fusion gains, what a router adds, and a call's host time.

All on Qwen3-30B-A3B's layer, in affine 4-bit and bfloat16, with cold weights.
"""

import argparse
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

import switchglu
import switchglu.torch
from switchglu import _core
from switchglu.cli.options import asking_for, choose_device
from switchglu.cli.shapes import DEFAULT_SHAPE, SHAPES

from .peers.checkpoints import PREFIX, as_mlx
from .peers.timing import Run
from .peers.weights import Format, random_weights
from .peers.workload import DTYPE, Inputs
from .timing import Timer, time_in_turns

SHAPE = SHAPES[DEFAULT_SHAPE]
RULE = switchglu.RoutingRule(SHAPE.top_k)
TOKENS = [1, 4, 16, 64, 512]
COPIES = 4
"""Of the weights. A run of calls rotates over them, each with other tokens."""
MAX_CALLS = 64


@torch.compile(dynamic=False)  # type: ignore[untyped-decorator]
def activate(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.silu(gate) * up


@torch.compile(dynamic=False)  # type: ignore[untyped-decorator]
def weigh(each: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    return (each[:, :, 0] * scores[..., None]).sum(1).to(each.dtype)


class Copy:
    """The same weights in MLX's layout, as a layer, and as a block with an 8-bit router."""

    def __init__(self, checkpoint: dict[str, torch.Tensor], device: str) -> None:
        parts = ("weight", "scales", "biases")

        def projection(name: str) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
            module = f"{PREFIX}.{name}_proj"
            w, scales, biases = (checkpoint[f"{module}.{p}"].to(device, copy=True) for p in parts)
            return w, scales, biases

        self.gate, self.up, self.down = map(projection, ("gate", "up", "down"))
        router = (torch.randn(SHAPE.experts, SHAPE.hidden_size) / SHAPE.hidden_size**0.5).to(DTYPE)
        names = (f"mlp.gate.{part}" for part in parts)
        weights = checkpoint | dict(zip(names, switchglu.quantize(router, bits=8), strict=True))
        self.layer = switchglu.SwitchGLU.from_weights(weights, PREFIX, device=device)
        self.block = switchglu.MoeBlock.from_weights(weights, "mlp", RULE, device=device)

    def operators(self, inputs: Inputs, fuses_gate: bool = False) -> torch.Tensor:
        x, ids = inputs.x[:, None, None], inputs.ids
        up = switchglu.gather_qmm(x, *self.up, rhs_indices=ids)
        if fuses_gate:
            hidden = switchglu.fused_gate_qmv_silu_mul(x, *self.gate, ids, up)
        else:
            hidden = activate(switchglu.gather_qmm(x, *self.gate, rhs_indices=ids), up)
        return weigh(switchglu.gather_qmm(hidden, *self.down, rhs_indices=ids), inputs.scores)

    def whole(self, inputs: Inputs, path: str) -> torch.Tensor:
        with asking_for(path):
            if self.layer.plan(len(inputs.x), RULE.top_k, DTYPE).path != path:
                raise RuntimeError(f"the layer does not take the path {path}")
            return self.layer(inputs.x, inputs.ids, inputs.scores)

    def routed(self, inputs: Inputs) -> torch.Tensor:
        return self.block(inputs.x)


ARMS: dict[str, Callable[[Copy, Inputs], torch.Tensor]] = {
    "Operators, unfused": Copy.operators,
    "Operators, half fused": partial(Copy.operators, fuses_gate=True),
    "Layer, unfused": partial(Copy.whole, path="gather_qmm"),
    "Layer, fused": partial(Copy.whole, path="fused"),
    "Block": Copy.routed,
}


def measure(copies: Sequence[Copy], tokens: int, seconds: float) -> list[float]:
    """Each arm's microseconds for one call. All follow the block's routing."""
    staged = []
    for copy in [*copies] * max(MAX_CALLS // tokens // len(copies), 1):
        x = torch.randn(tokens, SHAPE.hidden_size, dtype=DTYPE, device=copy.layer.device)
        staged.append((copy, Inputs(x, *copy.block.route(x))))
    runs = [Run([partial(arm, *call) for call in staged]) for arm in ARMS.values()]
    times = time_in_turns(runs, seconds)

    copy, last = staged[-1]
    expected = copy.layer(last.x.float(), last.ids, last.scores)
    for name, run in zip(ARMS, runs, strict=True):
        error = (run.output - expected).norm() / expected.norm()
        if not error < _core.error_bound("bfloat16"):
            raise RuntimeError(f"{name} is off by {error:.1e} for {tokens} tokens")
    return [time.median / len(staged) * 1e6 for time in times]


def host_timer(function: Callable[..., Any], *arguments: Any) -> Timer:
    """Too few calls to fill the GPU's queue, so the host never waits."""

    def timer() -> float:
        torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(MAX_CALLS):
            function(*arguments)
        return (time.perf_counter() - began) / MAX_CALLS

    return timer


def print_host_times(copy: Copy, checkpoint: dict[str, torch.Tensor], seconds: float) -> None:
    module = switchglu.torch.SwitchGLU.from_weights(checkpoint, PREFIX, device="cuda")
    x = torch.randn(1, SHAPE.hidden_size, dtype=DTYPE, device="cuda")
    arguments = (x, *copy.block.route(x))
    timers = {
        "`switchglu.SwitchGLU`": host_timer(copy.layer, *arguments),
        "`switchglu.torch.SwitchGLU`": host_timer(module, *arguments),
        "`torch.ops.switchglu.switch_glu`": host_timer(
            torch.ops.switchglu.switch_glu, *arguments, module.packed, module.layout
        ),
        "`switchglu.MoeBlock`": host_timer(copy.block, x),
        "`torch.relu`, for scale": host_timer(torch.relu, x),
    }
    print("\n| One token, eager | Host µs |\n| --- | ---: |")
    for name, summary in zip(timers, time_in_turns([*timers.values()], seconds), strict=True):
        print(f"| {name} | {summary.median * 1e6:.1f} |")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.operators", description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], help="the GPU if there is one")
    parser.add_argument("--seconds", type=float, default=0.5, help="of timed work for each row")
    arguments = parser.parse_args()
    device = choose_device(arguments.device)
    checkpoint = as_mlx(random_weights(SHAPE, Format.AFFINE, device))
    copies = [Copy(checkpoint, device) for _ in range(COPIES)]
    print(f"| Tokens, in µs | {' | '.join(ARMS)} |\n| ---: |{' ---: |' * len(ARMS)}")
    for tokens in TOKENS:
        cells = " | ".join(f"{time:,.1f}" for time in measure(copies, tokens, arguments.seconds))
        print(f"| {tokens} | {cells} |", flush=True)
    if device == "cuda":
        print_host_times(copies[0], checkpoint, arguments.seconds)


if __name__ == "__main__":
    main()
