"""Seeded weights in plain layouts, made on the device. Each arm repacks them into its own."""

import functools
from dataclasses import dataclass
from enum import Enum
from typing import Generic, Protocol, TypeVar

import torch

from switchglu.cli.shapes import Shape

from .workload import DTYPE, Workload

_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6)
_E2M1_RMS = 2.93
_E4M3_RMS = 13.5  # of the codes that are drawn
_INT4_RMS = 4.74  # of a code less its zero point


class Format(Enum):
    AFFINE = "affine 4-bit"
    ZERO_POINT = "int4 with 4-bit zero points"
    SYMMETRIC = "symmetric int4"
    FP8 = "FP8 in blocks of 128 x 128"
    MXFP4 = "mxfp4, group 32"
    BFLOAT16 = "bfloat16"
    AFFINE_8 = "affine 8-bit"
    GGML_Q4_0 = "Q4_0"
    GGML_Q4_K = "Q4_K"
    GGML_Q8_0 = "Q8_0"
    GGML_MXFP4 = "ggml's MXFP4"
    GGML_RANDOM = "random blocks of a ggml type"

    @property
    def is_affine(self) -> bool:
        return self in (Format.AFFINE, Format.AFFINE_8)

    @property
    def bits(self) -> int:
        return 8 if self in (Format.AFFINE_8, Format.FP8) else 4


FP8_BLOCK = 128


def served_format(workload: Workload) -> Format:
    """Returns the format that a serving engine has for the workload's checkpoint."""
    if workload.shape.mode == "mxfp4":
        return Format.MXFP4
    symmetric = dict.fromkeys(("gptq", "compressed-tensors"), Format.SYMMETRIC)
    return (symmetric | {"fp8": Format.FP8}).get(workload.scheme, Format.ZERO_POINT)


@dataclass(frozen=True)
class Projection:
    format: Format
    codes: torch.Tensor
    """[E, rows, columns / 2] of uint8, low nibble first. 8-bit codes have a byte each."""
    scales: torch.Tensor
    """[E, rows, groups] of bfloat16, or for mxfp4 of uint8 exponents. FP8 repeats a block's."""
    zeros: torch.Tensor
    """[E, rows, groups] of uint8. mxfp4 ignores them."""
    bias: torch.Tensor | None
    """[E, rows] of bfloat16."""

    @property
    def group_size(self) -> int:
        return int(self.codes.shape[-1] * 8 // self.format.bits // self.scales.shape[-1])

    @property
    def stored_bytes(self) -> int:
        """Returns the size of the codes, the scales and any offsets or zero points."""
        if self.format is Format.FP8:
            return int(self.codes.nbytes + 4 * self.scales.numel() // FP8_BLOCK)
        offset_bits = 16 if self.format.is_affine else 4 * (self.format is Format.ZERO_POINT)
        return int(self.codes.nbytes + self.scales.nbytes + self.scales.numel() * offset_bits // 8)

    @functools.cached_property
    def offsets(self) -> torch.Tensor:
        """The affine format's stand-in for zero points, rounded as it is stored."""
        return -self.scales * self.zeros

    def matrix(self, expert: int) -> torch.Tensor:
        """The exact values, [rows, columns] of float64."""
        packed, scales = self.codes[expert], self.scales[expert].double()[..., None]
        codes = packed
        if self.format.bits == 4:
            codes = torch.stack([packed & 15, packed >> 4], dim=-1)
        codes = codes.view(len(packed), -1, self.group_size)
        if self.format is Format.MXFP4:
            values = scales.new_tensor(_E2M1)[codes.int()] * torch.exp2(scales - 127)
        elif self.format is Format.FP8:
            values = codes.view(torch.float8_e4m3fn).double() * scales
        elif self.format.is_affine:
            values = codes * scales + self.offsets[expert][..., None]
        else:
            values = (codes.double() - self.zeros[expert][..., None]) * scales
        if self.format is Format.BFLOAT16:
            values = values.to(DTYPE).double()
        return values.flatten(1)


class Matrices(Protocol):
    """What the reference reads of a projection."""

    @property
    def format(self) -> Format: ...
    @property
    def bias(self) -> torch.Tensor | None: ...
    def matrix(self, expert: int) -> torch.Tensor: ...


Stored = TypeVar("Stored", bound=Matrices)


@dataclass(frozen=True)
class Weights(Generic[Stored]):
    shape: Shape
    gate_up: Stored
    """Gate's rows, then up's."""
    down: Stored

    @property
    def format(self) -> Format:
        return self.down.format


def gain_of(shape: Shape) -> float:
    """Gate and up keep a token's size, except that clipped SwiGLU's inputs reach its limit."""
    return 3 if shape.activation == "clipped_swiglu" else 1


def random_weights(
    shape: Shape, format: Format, device: str, group_size: int = 64
) -> Weights[Projection]:
    bits = format.bits
    group_size = {Format.MXFP4: 32, Format.FP8: FP8_BLOCK}.get(format, group_size)
    levels = 2**bits // 16  # for each of a 4-bit code's
    generator = torch.Generator(device).manual_seed(1)
    random = {"generator": generator, "device": device}

    def projection(codes: torch.Tensor, rms: float) -> Projection:
        experts, rows, size = codes.shape
        columns = size * 8 // bits
        groups = (experts, rows, columns // group_size)
        sizes = torch.empty(groups, dtype=DTYPE, device=device)
        sizes.uniform_(0.5, 1.5, generator=generator).mul_(rms / columns**0.5)
        if format is Format.MXFP4:
            scales = sizes.div_(_E2M1_RMS).log2_().round_().add_(127).to(torch.uint8)
        elif format is Format.FP8:
            scales = sizes[:, ::FP8_BLOCK].div(_E4M3_RMS).repeat_interleave(FP8_BLOCK, dim=1)
            codes = codes & 0x9F | 0x40  # Magnitudes from 2 to 30, so none is NaN.
        else:
            scales = sizes.div_(_INT4_RMS * levels)
        zeros = torch.randint(6 * levels, 10 * levels, groups, dtype=torch.uint8, **random)
        if format is Format.SYMMETRIC:
            zeros.fill_(8)
        bias = (torch.randn(experts, rows, **random) / 2).to(DTYPE) if shape.bias else None
        return Projection(format, codes, scales, zeros, bias)

    gate_up, down = _random_codes(shape, bits, device)
    return Weights(shape, projection(gate_up, gain_of(shape)), projection(down, 1))


@functools.lru_cache(maxsize=1)
def _random_codes(shape: Shape, bits: int, device: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Every format shares these, since they can be gigabytes."""
    generator = torch.Generator(device).manual_seed(0)

    def codes(rows: int, columns: int) -> torch.Tensor:
        size = columns * bits // 8
        packed = torch.empty(shape.experts, rows, size, dtype=torch.uint8, device=device)
        return packed.random_(generator=generator)

    hidden, intermediate = shape.hidden_size, shape.intermediate_size
    return codes(2 * intermediate, hidden), codes(hidden, intermediate)
