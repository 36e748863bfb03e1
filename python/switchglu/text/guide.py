"""Masks of the tokens that a grammar allows next, from llguidance."""

from __future__ import annotations

import re
import threading
from collections.abc import Sequence

import llguidance

from .tokenizer import Tokenizer

_LIMITS = llguidance.LLParserLimits(verbose_errors=False)  # Those would quote the reply.
_AFTER_REASON = re.compile(r"\n +1 \||<backtrace>|Enable '")


class Guide:
    """It follows one sequence. Where the grammar is satisfied, it also allows the end tokens."""

    def __init__(self, matcher: llguidance.LLMatcher, mask_bytes: int, ends: list[int]) -> None:
        self._matcher, self._mask_bytes, self._ends = matcher, mask_bytes, ends

    def copy(self) -> Guide:
        return Guide(self._matcher.deep_copy(), self._mask_bytes, self._ends)

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)

    def masks(self, draft: Sequence[int]) -> bytes:
        """Gives the next mask, and those along the draft for as long as that is allowed."""
        masks = [self.mask()]
        for token in draft:
            if token in self._ends or not masks[-1][token // 8] >> token % 8 & 1:
                break
            masks.append(self.mask(after=token))
        if len(masks) > 1:
            self._matcher.rollback(len(masks) - 1)
        return b"".join(masks)

    def mask(self, after: int | None = None) -> bytes:
        """Moves past any token `after`, and gives the mask of the next."""
        if after is not None:
            self.advance(after)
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
        return Guide(matcher, -(-self._vocab_size // 32) * 4, self._ends)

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
