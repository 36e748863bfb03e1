"""From any checkpoint that the package reads to a quantized one in mlx-lm's layout."""

from .conversion import Conversion, Loss
from .families import family_of
from .staging import check_unused, staged
from .targets import settle_format

__all__ = ["Conversion", "Loss", "check_unused", "family_of", "settle_format", "staged"]
