"""A router with its experts."""

from __future__ import annotations

import os
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from . import _core
from ._arguments import dtype_name, text, whole
from ._loaded import Keywords, Loaded, Plan, on_host
from ._router import RoutingRule, fields_of

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

Array = TypeVar("Array")


class MoeBlock(Loaded[_core.Block]):
    """A router, its experts, and perhaps a shared expert with or without a gate.

        y = experts(x, *route(router(x))) + sigmoid(shared_gate(x)) * shared(x)

    It is made by `load` or `from_weights`. Their keywords describe the experts, as a `SwitchGLU`'s
    do. A block is immutable, and any number of threads and streams may call it at once.
    """

    _SHOWN = ("rule",)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        prefix: str,
        rule: RoutingRule | None = None,
        **keywords: Unpack[Keywords],
    ) -> Self:
        """Loads the block `prefix`, such as "model.layers.0.mlp", from a folder or one file.

        Without a `rule`, the model's family and config.json give it.
        """
        fields = None if rule is None else fields_of(rule)
        build = partial(_core.Block.load, os.fsencode(path), text("prefix", prefix), fields)
        return cls._make(build, keywords)

    @classmethod
    def from_weights(
        cls,
        weights: Mapping[str, Any],
        prefix: str,
        rule: RoutingRule,
        **keywords: Unpack[Keywords],
    ) -> Self:
        """Builds the block `prefix` from NumPy arrays or PyTorch tensors on any device."""
        start = f"{prefix}." if text("prefix", prefix) else ""
        names = [name for name in weights if name.startswith(start)]
        if not names:
            raise ValueError(f"no tensor's name starts with {start!r}")
        build = partial(_core.Block.from_weights, on_host(weights, names), prefix, fields_of(rule))
        return cls._make(build, keywords)

    def __call__(self, x: Array) -> Array:
        """Runs the block on `x`, [..., H], and returns an array like it."""
        y: Array = self._inner.forward(x)
        return y

    def route(self, x: Array) -> tuple[Array, Array]:
        """The indices and scores that a call would use, as `switchglu.route` returns them."""
        return self._inner.route(x)

    def plan(self, tokens: int, dtype: Any = "float32") -> Plan:
        """What a call's experts would do now. See `SwitchGLU.plan`."""
        return Plan(**self._inner.plan(whole("tokens", tokens, width=64), dtype_name(dtype)))

    @property
    def rule(self) -> RoutingRule:
        """How tokens are routed."""
        top_k, scoring, normalize, groups, top_groups, scale = self._facts["rule"]
        return RoutingRule(
            top_k,
            scoring=scoring,
            normalize=normalize,
            groups=groups,
            top_groups=top_groups,
            scale=scale,
        )
