"""A whole model, from token ids to token ids."""

from __future__ import annotations

import math
import numbers
import os
import reprlib
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from . import _core
from ._arguments import dtype_name, quantization, to_bytes, to_int
from ._hub import find_model
from ._quantization import quality_warning

if TYPE_CHECKING:
    from typing_extensions import Self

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
    presence_penalty: float = 0
    frequency_penalty: float = 0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    log_probs: int | None = None  # How many of the likeliest tokens come with each token's own.
    scores_prompt: bool = False
    cache_salt: str | None = ""  # None shares no prefix.

    def request(self, prompt: list[int], allowed: bytes = b"") -> _core.Request:
        """`allowed` is a mask for the first token, as `Batcher.allow` takes it."""
        sampling = _core.Sampling(
            _real("temperature", self.temperature),
            None if self.top_k is None else to_int("top_k", self.top_k),
            _real("top_p", self.top_p),
            _real("min_p", self.min_p),
            None if self.seed is None else to_int("seed", self.seed, width=65) % 2**64,
            _real("repetition_penalty", self.repetition_penalty),
            _real("presence_penalty", self.presence_penalty) or 0,
            _real("frequency_penalty", self.frequency_penalty) or 0,
            {
                to_int("a token in logit_bias", token): _real("a value of logit_bias", bias) or 0
                for token, bias in self.logit_bias.items()
            },
        )
        return _core.Request(
            prompt,
            to_int("max_tokens", self.max_tokens),
            sampling,
            bool(self.ignore_eos),
            None if self.log_probs is None else to_int("logprobs", self.log_probs),
            self.scores_prompt,
            allowed,
            self.cache_salt,
        )


class Generation:
    """One sequence, in a cache of its own size, or of the size that fits in memory."""

    def __init__(
        self, model: _core.Model, prompt: list[int], sampling: Sampling, speculate: int = 0
    ) -> None:
        self.batcher = _core.Batcher.for_one(
            model, sampling.request(prompt), to_int("speculate", speculate)
        )
        wanted = min(len(prompt) + int(sampling.max_tokens), model.context_length)
        self.is_limited_by_memory = self.batcher.max_length < wanted

    def close(self) -> None:
        """Frees the cache, which the traceback of an interruption would otherwise keep."""
        del self.batcher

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
    return [to_int(f"an id in {name}", each) for each in ids]


def _real(name: str, value: object) -> float | None:
    if value is None:
        return None
    with suppress(OverflowError):
        if isinstance(value, numbers.Real) and math.isfinite(value):
            return float(value)
    raise ValueError(f"{name} is {reprlib.repr(value)}: expected a finite number")


class Model:
    """A decoder whose expert layers are `MoeBlock`s.

    It is made by `load`. A model is immutable, and any number of threads may use it at once.
    """

    def __init__(self, inner: _core.Model) -> None:
        if not isinstance(inner, _core.Model):
            raise TypeError("make one with Model.load")
        self._inner = inner
        # A call's cache of experts takes all the free memory, so such a model's calls take turns.
        self._turn = threading.Lock() if inner.host_bytes else nullcontext()

    @classmethod
    def load(
        cls,
        path_or_hub_id: str | os.PathLike[str],
        *,
        device: object = "cpu",
        dtype: Any = None,
        bits: int | None = None,
        group_size: int | None = None,
        mode: str | None = None,
        batch_invariant: bool = False,
        act_bits: int | None = None,
        gpu_memory: int | str | None = None,
    ) -> Self:
        """Loads a folder or a GGUF file, or downloads owner/name or owner/name:Q4_K_M.

        Args:
            device: "cpu", "cuda", "cuda:N" or a `torch.device`.
            dtype: The activations' type; if None, float32 on the CPU and the checkpoint's on a GPU.
            bits, group_size, mode: Any of them quantizes unquantized weights, as `quantize` does.
            batch_invariant: Makes a token's bits independent of the others in its step.
            act_bits: With 8, the experts quantize their activations where that is quicker.
            gpu_memory: The most that it takes of a GPU, in bytes or such as "12GiB". Experts that
                do not fit stay in host memory, with or without it.
        """
        path = find_model(path_or_hub_id)
        settings = (bits, group_size, mode, batch_invariant, act_bits)
        return cls(load_decoder(path, device, dtype, *settings, gpu_memory=gpu_memory))

    def generate(
        self,
        prompt_ids: Any,
        max_tokens: int = 256,
        *,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        seed: int | None = None,
        ignore_eos: bool = False,
        speculate: int = 0,
    ) -> list[int]:
        """The new ids, up to and with an end token, `max_tokens` or the end of the context.

        `prompt_ids` is a list, an array or a tensor. A sampling value of None is that of
        generation_config.json, or else greedy; a `seed` of None is random.
        """
        sampling = Sampling(
            max_tokens, temperature, top_k, top_p, min_p, seed, ignore_eos, repetition_penalty
        )
        prompt = token_ids("prompt_ids", prompt_ids)
        with self._turn, closing(Generation(self._inner, prompt, sampling, speculate)) as tokens:
            return [token for token, _ in tokens]

    def logits(self, prompt_ids: Any) -> NDArray[np.float32]:
        """[vocab_size], at the last position."""
        with self._turn:
            return np.array(self._inner.logits(token_ids("prompt_ids", prompt_ids)), np.float32)

    @property
    def family(self) -> str:
        """Such as "qwen3_moe"."""
        return self._inner.family

    @property
    def vocab_size(self) -> int:
        """The number of logits."""
        return self._inner.vocab_size

    @property
    def context_length(self) -> int:
        """The most tokens in a sequence, with its prompt."""
        return self._inner.context_length

    @property
    def eos_ids(self) -> list[int]:
        """The end tokens of config.json and generation_config.json."""
        return self._inner.eos_ids

    @property
    def device(self) -> str:
        """Either "cpu" or "cuda:N"."""
        return self._inner.device

    @property
    def dtype(self) -> str:
        """The activations' type."""
        return self._inner.dtype

    @property
    def weight_bytes(self) -> int:
        """The size of the repacked weights."""
        return self._inner.weight_bytes

    @property
    def host_bytes(self) -> int:
        """The part of them that is in host memory, though the model is on a GPU."""
        return self._inner.host_bytes

    def __repr__(self) -> str:
        names = ["family", "vocab_size", "context_length", "device", "dtype", "weight_bytes"]
        fields = ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
        return f"{type(self).__name__}({fields})"


def load_decoder(
    path: Path,
    device: object,
    dtype: Any,
    bits: int | None,
    group_size: int | None,
    mode: str | None,
    batch_invariant: bool,
    act_bits: int | None,
    progress: Callable[[int, int], None] | None = None,
    gpu_memory: int | str | None = None,
) -> _core.Model:
    form = None
    if (bits, group_size, mode) != (None, None, None):
        form = quantization(group_size, bits, "affine" if mode is None else mode, None)
        if warning := quality_warning(form[1]):
            warnings.warn(warning, stacklevel=3)
    name = None if dtype is None else dtype_name(dtype)
    act_bits = None if act_bits is None else to_int("act_bits", act_bits)
    # Python hears Ctrl-C only while it runs, so it is called after each layer even for nothing.
    progress = progress or (lambda done, layers: None)
    cap = to_bytes("gpu_memory", gpu_memory)
    model = _core.Model.load(
        os.fsencode(path), str(device), name, form, bool(batch_invariant), act_bits, progress, cap
    )
    if ignored := ", ".join(model.ignored_settings):
        message = f"these of the model's generation settings are not followed: {ignored}"
        warnings.warn(message, stacklevel=3)
    return model
