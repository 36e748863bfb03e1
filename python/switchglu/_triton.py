"""The gated activations as one elementwise Triton kernel, forward and backward.

A program owns one tile of y, and the gates and ups that make it. The grid has the tiles' columns on
its first axis and their rows on its second, so an address needs no division.
"""

import math
from collections.abc import Iterator

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import _core
from ._arrays import dense_tensor

TILES = {
    2: ((64, 64), (16, 256), (4, 1024)),
    4: ((32, 64), (8, 256), (2, 1024)),
}
"""A tile's rows and columns by the element's bytes, narrowest first.

Larger tiles need fewer programs, but Ascend 910's 192 KiB buffer must hold a tile's operands twice.
That allows 4,096 elements in 16 bits, and in float32 2,048 with at most 1,024 columns.
"""

MAX_PROGRAMS = 65535
"""Ascend's limit on a whole grid, which is also CUDA's on the second axis."""


@triton.jit(do_not_specialize=["first_column_tile", "first_row_tile"])  # type: ignore[untyped-decorator]
def kernel(
    gate_up: tl.tensor,
    y_gradient: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    width: tl.tensor,
    first_column_tile: tl.tensor,
    first_row_tile: tl.tensor,
    linear: tl.tensor,
    shift: tl.tensor,
    limit: tl.tensor,
    cubic: tl.constexpr,
    interleaved: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
) -> None:
    """`GateForm` of src/ops/activation.h, for y of [rows, columns] and gate_up of [rows, width].

    `out` is y if `y_gradient` is None, and otherwise the gradient of `gate_up`.
    """
    left = (first_column_tile + tl.program_id(0)).to(tl.int64) * tile_columns
    top = (first_row_tile + tl.program_id(1)).to(tl.int64) * tile_rows
    row = top + tl.arange(0, tile_rows)[:, None]
    column = left + tl.arange(0, tile_columns)[None, :]
    y_offsets = row * columns + column
    y_mask = (row < rows) & (column < columns)

    if interleaved:
        # Whole pairs are loaded and then split, since loads with a stride of 2 are not vectorized.
        pair_column = 2 * left + tl.arange(0, 2 * tile_columns)[None, :]
        offsets = row * width + pair_column
        mask = (row < rows) & (pair_column < width)
        pairs = tl.load(gate_up + offsets, mask)
        gate, up = tl.split(tl.reshape(pairs, (tile_rows, tile_columns, 2)))
    else:
        offsets = row * width + column
        gate = tl.load(gate_up + offsets, y_mask)
        up = tl.load(gate_up + columns + offsets, y_mask)
    gate = gate.to(tl.float32)
    up = up.to(tl.float32)

    # Unlike tl.minimum, a comparison passes NaN through on every back end.
    g = tl.where(gate > limit, limit, gate)
    u = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up)) + shift
    # Without a cubic term, an infinite gate must not meet a coefficient of zero.
    factor = linear + cubic * g * g if cubic != 0 else linear
    s = 1 / (1 + tl.exp(-g * factor))

    element = out.dtype.element_ty
    if y_gradient is None:
        tl.store(out + y_offsets, (g * s * u).to(element), y_mask)
    else:
        given = tl.load(y_gradient + y_offsets, y_mask).to(tl.float32)
        slope = linear + 3 * cubic * g * g if cubic != 0 else linear
        by_gate = (tl.where(gate > limit, 0, (s + g * s * (1 - s) * slope) * u) * given).to(element)
        by_up = (tl.where(tl.abs(up) > limit, 0, g * s) * given).to(element)
        if interleaved:
            pairs = tl.reshape(tl.join(by_gate, by_up), (tile_rows, 2 * tile_columns))
            tl.store(out + offsets, pairs, mask)
        else:
            tl.store(out + offsets, by_gate, y_mask)
            tl.store(out + columns + offsets, by_up, y_mask)


def gated_activation(
    gate_up: Tensor, activation: str, alpha: float, limit: float, interleaved: bool
) -> Tensor:
    """Does what the extension's operator of this name does."""
    return gated_activation_backward(gate_up, None, activation, alpha, limit, interleaved)


def gated_activation_backward(
    gate_up: Tensor,
    y_gradient: Tensor | None,
    activation: str,
    alpha: float,
    limit: float,
    interleaved: bool,
) -> Tensor:
    """Does what the extension's operator of this name does, or returns y without `y_gradient`."""
    gate_up = dense_tensor("gate_up", gate_up)
    # The extension checks the settings and the type, on a tensor without elements.
    nothing = torch.empty(0, dtype=gate_up.dtype, device="cpu")
    _core.gated_activation(nothing, activation, alpha, limit, interleaved)
    if gate_up.ndim == 0 or gate_up.shape[-1] % 2:
        raise ValueError(f"gate_up has shape {[*gate_up.shape]}: expected an even last dimension")
    *batch, width = gate_up.shape
    rows, columns = math.prod(batch), width // 2
    if y_gradient is not None:
        y_gradient = dense_tensor("y_gradient", y_gradient)
        given = [*y_gradient.shape], y_gradient.dtype, y_gradient.device
        expected = [*batch, columns], gate_up.dtype, gate_up.device
        if given != expected:
            raise ValueError(
                "y_gradient has shape {} of {} on {}: expected {} of {} on {}".format(
                    *given, *expected
                )
            )
    out = gate_up.new_empty((*batch, columns if y_gradient is None else width))
    if out.numel() == 0:
        return out

    tile = choose_tile(gate_up.itemsize, columns, backward=y_gradient is not None)
    form = _coefficients(activation, alpha, limit)
    # Triton launches on the current device, wherever the tensors are.
    with torch.accelerator.device_index(gate_up.device.index):
        for first, grid in grids(triton.cdiv(columns, tile[1]), triton.cdiv(rows, tile[0])):
            kernel[grid](
                gate_up, y_gradient, out, rows, columns, width, *first, *form, interleaved, *tile
            )
    return out


def _coefficients(activation: str, alpha: float, limit: float) -> tuple[float, float, float, float]:
    """Returns `GateForm`'s linear, shift, limit and cubic, which the extension does not expose."""
    return {
        "swiglu": (1.0, 0.0, math.inf, 0.0),
        "geglu": (1.5957691216, 0.0, math.inf, 0.0713548163),
        "clipped_swiglu": (alpha, 1.0, limit, 0.0),
        "clamped_swiglu": (1.0, 0.0, limit, 0.0),
    }[activation]


def choose_tile(itemsize: int, columns: int, backward: bool) -> tuple[int, int]:
    """The backward pass has five operands rather than three, so its tiles have half the rows."""
    tiles = TILES[itemsize]
    tile_rows, tile_columns = next((tile for tile in tiles if columns <= tile[1]), tiles[-1])
    return tile_rows // 2 if backward else tile_rows, tile_columns


def grids(column_tiles: int, row_tiles: int) -> Iterator[tuple[tuple[int, int], tuple[int, int]]]:
    """Yields the first tile and the grid of each launch. Only a large tensor needs several."""
    across = min(column_tiles, MAX_PROGRAMS)
    down = MAX_PROGRAMS // across
    for top in range(0, row_tiles, down):
        for left in range(0, column_tiles, across):
            yield (left, top), (min(across, column_tiles - left), min(down, row_tiles - top))
