"""What is measured: a layer's shape, and the inputs of a run of calls."""

from dataclasses import dataclass

import torch

from switchglu.cli.shapes import Shape

DTYPE = torch.bfloat16
SCHEMES = {
    "mlx": "MLX",
    "awq": "AWQ",
    "gptq": "symmetric GPTQ",
    "compressed-tensors": "symmetric compressed-tensors",
    "fp8": "block FP8",
}
MAX_COPIES = 64
# A sample is a run of calls, each with another copy and routing, that reads about this much.
SAMPLE_BYTES = 1.5e9
MAX_CALLS = 64


@dataclass(frozen=True)
class Workload:
    name: str
    shape: Shape
    tokens: list[int]
    skewed: bool
    device: str
    dtype: str = "bfloat16"
    """Of x. Only the arms for a CPU take another."""
    bits: int = 4
    """Of affine weights. Likewise."""
    scheme: str = "mlx"
    """The quantizer whose checkpoint switchglu loads: one of `SCHEMES`."""
    group_size: int = 64
    """Of integer weights."""
    act_bits: int | None = None
    cold_bytes: int = 1 << 30
    """An arm's calls rotate over copies of its weights that together hold this much."""

    def describe_weights(self) -> str:
        is_integer = self.shape.mode == "affine" and self.scheme != "fp8"
        groups = f", {self.bits} bits in groups of {self.group_size}" * is_integer
        return SCHEMES[self.scheme] + groups + ", act_bits=8" * bool(self.act_bits)

    def copies(self, weight_bytes: int) -> int:
        return min(-(-self.cold_bytes // weight_bytes), MAX_COPIES)


@dataclass(frozen=True)
class Inputs:
    x: torch.Tensor
    """[tokens, H]."""
    ids: torch.Tensor
    """[tokens, top_k] of int32, distinct within a token."""
    scores: torch.Tensor
    """[tokens, top_k] of float32, exact in bfloat16, so that an arm may take either."""

    def experts_touched(self) -> int:
        return len(self.ids.unique())


def draw_calls(workload: Workload, tokens: int, expert_bytes: int, turn: int) -> list[Inputs]:
    """A sample's calls: a multiple of `turn`, so that the next one starts on the coldest copy."""
    shape, device = workload.shape, workload.device
    random = {"generator": torch.Generator(device).manual_seed(tokens), "device": device}
    x = torch.randn(tokens, shape.hidden_size, **random).to(getattr(torch, workload.dtype))
    scores = ((torch.rand(tokens, shape.top_k, **random) + 0.5) / shape.top_k).to(DTYPE).float()

    calls: list[Inputs] = []
    total_bytes = 0
    while len(calls) % turn or (len(calls) < MAX_CALLS and total_bytes < SAMPLE_BYTES):
        logits = torch.rand(1 if workload.skewed else tokens, shape.experts, **random)
        ids = logits.topk(shape.top_k).indices.expand(tokens, -1).int().contiguous()
        calls.append(Inputs(x, ids, scores))
        total_bytes += calls[-1].experts_touched() * expert_bytes
    return calls
