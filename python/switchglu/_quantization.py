"""The format that each matrix of a model gets. The rules are in src/nn/quantization.h."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from . import _core
from ._arguments import quantization

Role: TypeAlias = Literal[
    "experts",
    "mlp",
    "attention",
    "router",
    "embedding",
    "head",
    "tied_embedding",
    "residual_gate",
    "ngram_table",
]


class Format(NamedTuple):
    """`quantize`'s arguments, in their order."""

    group_size: int
    bits: int
    mode: str = "affine"

    @classmethod
    def resolve(cls, group_size: int | None, bits: int | None, mode: str) -> Format:
        """Fills in the mode's defaults for what is None."""
        group_size, bits, mode, _ = quantization(group_size, bits, mode, None)
        resolved = _core.resolve_format(group_size, bits, mode)
        return cls(resolved[0], resolved[1], mode)


@dataclass(frozen=True)
class QuantizationPolicy:
    """`family` is config.json's `model_type`. The experts' format does not depend on it."""

    requested: Format
    family: str = ""

    def format_for(self, role: Role, name: str, columns: int) -> Format | None:
        """The format for a matrix with rows of `columns` weights, or None if it stays as it is.

        Experts never stay as they are: those that cannot be quantized raise `ValueError`.
        """
        fields = _core.policy_format(self.requested, self.family, role, name, columns)
        return None if fields is None else Format(*fields)


def quality_warning(bits: int | None) -> str | None:
    """What to tell a user who asks for a format that harms any model."""
    if bits != 2:
        return None
    return "2 bits change the experts' weights by over 30%, which ruins most models' answers"


def check_error(
    name: str, form: Format, dtype: str, error: float, *, has_global_scale: bool
) -> None:
    """Raises `ValueError` if a tensor's relative L2 `error` is far above its format's usual one.

    `dtype` is the type of affine scales.
    """
    _core.check_quantization_error(name, form, dtype, has_global_scale, error)
