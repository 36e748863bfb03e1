"""From any checkpoint that the package reads to a quantized one in mlx-lm's layout."""

from .config import family_of
from .conversion import Conversion, Loss
from .staging import check_unused, staged
from .targets import resolve_format

__all__ = ["Conversion", "Loss", "check_unused", "family_of", "resolve_format", "staged"]
