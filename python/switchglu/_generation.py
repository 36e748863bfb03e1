"""Requests to the decoder, and the loop for one of them alone."""

from __future__ import annotations

import math
import numbers
import reprlib
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from . import _core
from ._arguments import whole

NOT_FINITE = "the model's logits are not finite: its values may be too large for the dtype"


@dataclass(frozen=True)
class Sampling:
    """None leaves a value to generation_config.json. The extension checks the ranges."""

    max_tokens: int
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    ignore_eos: bool = False
    repetition_penalty: float | None = None

    def request(self, prompt: list[int]) -> _core.Request:
        return _core.Request(
            prompt,
            whole("max_tokens", self.max_tokens),
            _real("temperature", self.temperature),
            None if self.top_k is None else whole("top_k", self.top_k),
            _real("top_p", self.top_p),
            _real("min_p", self.min_p),
            None if self.seed is None else whole("seed", self.seed, width=65) % 2**64,
            bool(self.ignore_eos),
            _real("repetition_penalty", self.repetition_penalty),
        )


class Generation:
    """One sequence, in a cache of its own size, or of the size that fits in memory."""

    def __init__(self, model: _core.Model, prompt: list[int], sampling: Sampling) -> None:
        self.batcher = _core.Batcher.for_one(model, sampling.request(prompt))
        wanted = min(len(prompt) + int(sampling.max_tokens), model.context_length)
        self.is_limited_by_memory = self.batcher.max_length < wanted

    def __iter__(self) -> Iterator[tuple[int, str | None]]:
        """Each token, and with the last one "stop" or "length". Signals are heard between steps."""
        while True:
            for _, token, finish in self.batcher.step():
                if finish == "error":
                    raise RuntimeError(NOT_FINITE)
                if finish == "length" and self.is_limited_by_memory:
                    warnings.warn(
                        f"the answer is cut off: the free memory holds a KV cache of only "
                        f"{self.batcher.max_length} tokens",
                        stacklevel=2,
                    )
                yield token, finish
                if finish is not None:
                    return


def token_ids(name: str, value: Any) -> list[int]:
    """Of a list, an array or a tensor, [N] or [1, N]."""
    ids = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(ids, list | tuple | range):
        raise ValueError(f"{name} is {reprlib.repr(value)}: expected a sequence of token ids")
    if ids and isinstance(ids[0], list | tuple):
        if len(ids) > 1:
            raise ValueError(f"{name} holds {len(ids)} sequences: expected one")
        ids = ids[0]
    return [whole(f"an id in {name}", each) for each in ids]


def _real(name: str, value: object) -> float | None:
    if value is None:
        return None
    with suppress(OverflowError):
        if isinstance(value, numbers.Real) and math.isfinite(value):
            return float(value)
    raise ValueError(f"{name} is {reprlib.repr(value)}: expected a finite number")
