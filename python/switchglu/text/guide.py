"""Masks of the tokens that a grammar allows next, from llguidance."""

from __future__ import annotations

import re
import threading

import llguidance

from .tokenizer import Tokenizer

_LIMITS = llguidance.LLParserLimits(verbose_errors=False)  # Those would quote the reply.
_AFTER_REASON = re.compile(r"\n +1 \||<backtrace>|Enable '")


class Guide:
    """It follows one sequence. Where the grammar is satisfied, it also allows the end tokens."""

    def __init__(self, matcher: llguidance.LLMatcher, mask_bytes: int) -> None:
        self._matcher, self._mask_bytes = matcher, mask_bytes

    def copy(self) -> Guide:
        return Guide(self._matcher.deep_copy(), self._mask_bytes)

    def mask(self, after: int | None = None) -> bytes:
        """Moves past the token `after`, and gives a mask for `Batcher.allow`."""
        if after is not None:
            self._matcher.consume_token(after)
        mask = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            # What follows is the grammar's text, a backtrace, or advice on llguidance's options.
            reason = " ".join(_AFTER_REASON.split(self._matcher.get_error())[0].split())
            raise ValueError(f"the schema cannot be followed: {reason:.300}")
        return mask[: self._mask_bytes]


class Guides:
    """Any number of threads may use it. It reads the vocabulary when it is first needed."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_ids: list[int]) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        ends = dict.fromkeys([*eos_ids, tokenizer.eos_id])
        self._ends = [token for token in ends if token is not None and 0 <= token < vocab_size]
        self._lock = threading.Lock()
        self._vocabulary: llguidance.LLTokenizer | None = None

    def start(self, grammar: str) -> Guide:
        matcher = llguidance.LLMatcher(
            self._read_vocabulary(), grammar, log_level=0, limits=_LIMITS
        )
        return Guide(matcher, -(-self._vocab_size // 32) * 4)

    def _read_vocabulary(self) -> llguidance.LLTokenizer:
        with self._lock:
            if self._vocabulary is None:
                if not self._ends:
                    raise ValueError("the model has no end token, at which a grammar could end")
                size = max(self._vocab_size, self._tokenizer.size)
                self._vocabulary = llguidance.LLTokenizer(
                    self._tokenizer.to_json(), size, self._ends
                )
            return self._vocabulary
