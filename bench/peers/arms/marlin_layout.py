"""What SGLang's and vLLM's builds of Marlin MoE share: the weights' layout and the block sizes."""

from collections.abc import Callable

import torch

from switchglu.cli.shapes import Shape

from ..weights import Format, Projection, Weights
from ..workload import Workload
from .arm import Tensors

Repack = Callable[[torch.Tensor, int, int], torch.Tensor]
"""A build's kernel that reorders one GPTQ matrix of 4-bit codes, given its K and N."""

_BLOCKS = (8, 16, 32, 48, 64)


def blocks(workload: Workload, tokens: int) -> list[int]:
    """Returns the engines' block size for this many tokens, and its neighbours."""
    share = tokens * workload.shape.top_k / workload.shape.experts
    usual = sum(share >= 0.9 * block for block in _BLOCKS[:-1])
    sizes = {*_BLOCKS[max(usual - 1, 0) : usual + 2]}
    if workload.skewed:
        sizes.add(next((block for block in _BLOCKS if block >= tokens), _BLOCKS[-1]))
    return sorted(sizes)


def padded_sizes(shape: Shape) -> tuple[int, int]:
    """Returns the hidden and intermediate sizes in whole tiles, which changes only gpt-oss."""
    hidden, intermediate = shape.hidden_size, shape.intermediate_size
    return hidden + -hidden % 256, intermediate + -intermediate % 128


def pack(weights: Weights[Projection], repack: Repack) -> tuple[Tensors, Tensors]:
    hidden, intermediate = padded_sizes(weights.shape)
    return (
        _pack(weights.gate_up, 2, intermediate, hidden, repack),
        _pack(weights.down, 1, hidden, intermediate, repack),
    )


def _pack(projection: Projection, parts: int, rows: int, columns: int, repack: Repack) -> Tensors:
    """Pads each of `parts` stacked matrices to [rows, columns], in Marlin's layouts."""
    experts, outputs = len(projection.codes), parts * rows
    groups = columns // projection.group_size

    def transposed(tensor: torch.Tensor, length: int) -> torch.Tensor:
        stack = tensor.unflatten(-2, (parts, -1))
        padding = (0, length - stack.shape[-1], 0, rows - stack.shape[-2])
        return torch.nn.functional.pad(stack, padding).flatten(-3, -2).mT.contiguous()

    def by_fragment(tensor: torch.Tensor) -> torch.Tensor:
        return _swap(transposed(tensor, groups), 8, 8)

    words = projection.codes.view(torch.int32)
    codes = words.new_empty(experts, columns // 16, 2 * outputs)
    for expert in range(experts):
        matrix = transposed(words[expert], columns // 8)
        codes[expert] = repack(matrix, columns, outputs)

    tensors = {"codes": codes, "scales": by_fragment(projection.scales)}
    if projection.format is Format.MXFP4:
        tensors["scales"] = _swap(tensors["scales"], 2, 2).view(torch.float8_e8m0fnu)
    elif projection.format is Format.ZERO_POINT:
        zeros = _swap(by_fragment(projection.zeros), 4, 2)
        tensors["zeros"] = (zeros[..., ::2] | zeros[..., 1::2] << 4).view(torch.int32)
    if projection.bias is not None:
        bias = transposed(projection.bias[..., None], 1)
        tensors["bias"] = bias.view(-1, 4, 4, 2).transpose(1, 2).reshape(experts, outputs)
    return tensors


def _swap(tensor: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    """Transposes each run of `rows * columns` elements."""
    return tensor.view(-1, rows, columns).mT.reshape(tensor.shape)
