"""What a layer and a block share: how they are made, and what they say of themselves."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, TypedDict, TypeVar

from . import _core
from ._arguments import whole
from ._arrays import library_of

if TYPE_CHECKING:
    from typing_extensions import Self

Inner = TypeVar("Inner", _core.Layer, _core.Block)


@dataclass(frozen=True)
class Plan:
    """What a call will do, and why."""

    path: Literal["fused", "gather_qmm"]
    kernel: str
    reason: str
    workspace_bytes: int


class Keywords(TypedDict, total=False):
    """Those of `SwitchGLU.from_weights`."""

    group_size: int | None
    bits: int | None
    mode: str | None
    activation: str | None
    swiglu_alpha: float | None
    swiglu_limit: float | None
    device: object
    batch_invariant: bool
    experts: range | None


class Loaded(Generic[Inner]):
    _SHOWN: ClassVar[tuple[str, ...]]

    def __init__(self, inner: Inner) -> None:
        if not isinstance(inner, _core.Layer | _core.Block):
            name = type(self).__name__
            raise TypeError(f"make one with {name}.load or {name}.from_weights")
        self._inner: Inner = inner
        # Copied out, since torch.compile cannot look into the extension.
        self._facts: dict[str, Any] = {
            name: getattr(inner, name)
            for name, member in vars(type(inner)).items()
            if isinstance(member, property)
        }

    @classmethod
    def _make(cls, build: Callable[[_core.LoadOptions], Inner], keywords: Keywords) -> Self:
        return cls(build(load_options(**keywords)))

    @property
    def num_experts(self) -> int:
        """E, the experts that tokens are routed to."""
        return int(self._facts["num_experts"])

    @property
    def hidden_size(self) -> int:
        """H, the length of a token's input and output."""
        return int(self._facts["hidden_size"])

    @property
    def activation(self) -> str:
        """One of "swiglu", "geglu", "clipped_swiglu" and "clamped_swiglu"."""
        return str(self._facts["activation"])

    @property
    def swiglu_alpha(self) -> float | None:
        """None unless the activation is clipped SwiGLU."""
        return float(self._facts["swiglu_alpha"]) if self.activation == "clipped_swiglu" else None

    @property
    def swiglu_limit(self) -> float | None:
        """None unless the activation is clipped or clamped SwiGLU."""
        has_limit = self.activation in ("clipped_swiglu", "clamped_swiglu")
        return float(self._facts["swiglu_limit"]) if has_limit else None

    @property
    def device(self) -> str:
        """Either "cpu" or "cuda:N"."""
        return str(self._facts["device"])

    @property
    def weight_bytes(self) -> int:
        """The size of the repacked weights."""
        return int(self._facts["weight_bytes"])

    def __repr__(self) -> str:
        names = ["num_experts", "hidden_size", *self._SHOWN, "device", "weight_bytes"]
        fields = ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
        return f"{type(self).__name__}({fields})"


def on_host(weights: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return {name: library_of(weights[name]).to_host(weights[name]) for name in names}


def load_options(
    *,
    group_size: int | None = None,
    bits: int | None = None,
    mode: str | None = None,
    activation: str | None = None,
    swiglu_alpha: float | None = None,
    swiglu_limit: float | None = None,
    device: object = "cpu",
    batch_invariant: bool = False,
    experts: range | None = None,
    **others: object,
) -> _core.LoadOptions:
    if others:
        known = ", ".join(Keywords.__annotations__)
        raise TypeError(f"unknown keyword {next(iter(others))!r}: expected some of {known}")
    return _core.LoadOptions(
        device=str(device),
        mode=None if mode is None else str(mode),
        group_size=None if group_size is None else whole("group_size", group_size),
        bits=None if bits is None else whole("bits", bits),
        activation=None if activation is None else str(activation),
        swiglu_alpha=None if swiglu_alpha is None else float(swiglu_alpha),
        swiglu_limit=None if swiglu_limit is None else float(swiglu_limit),
        batch_invariant=bool(batch_invariant),
        experts=None if experts is None else _bounds(experts),
    )


def _bounds(experts: object) -> tuple[int, int]:
    if not isinstance(experts, range) or experts.step != 1:
        raise ValueError(f"experts is {experts!r}: expected a range with a step of 1")
    return whole("experts", experts.start, width=64), whole("experts", experts.stop, width=64)
