"""How well a model predicts a text, and how close it comes to another model."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from . import _core


@dataclass
class Scores:
    """Sums over the predicted tokens, in nats."""

    tokens: int = 0
    loss: float = 0
    reference_loss: float = 0
    divergence: float = 0
    equal_tops: int = 0

    def add(self, window: list[int], model: _core.Model, reference: _core.Model | None) -> None:
        """The window's first half is only context, as in llama.cpp."""
        first = len(window) // 2
        theirs = None if reference is None else _log_probabilities(reference, window, first)
        ours = _log_probabilities(model, window, first)
        for token, row in zip(window[first + 1 :], ours, strict=True):
            self.tokens += 1
            self.loss -= float(row[token])
            if theirs is not None:
                right = next(theirs)
                self.reference_loss -= float(right[token])
                self.divergence += float(np.sum(np.exp(right) * (right - row)))
                self.equal_tops += int(right.argmax() == row.argmax())

    def report(self, has_reference: bool) -> dict[str, float]:
        report = {"tokens": self.tokens, "perplexity": self._perplexity(self.loss)}
        if has_reference:
            report["reference_perplexity"] = self._perplexity(self.reference_loss)
            report["kl_divergence"] = self.divergence / self.tokens
            report["equal_top_tokens"] = self.equal_tops / self.tokens
        return report

    def _perplexity(self, loss: float) -> float:
        return math.exp(min(loss / self.tokens, _LARGEST_EXPONENT))


_LARGEST_EXPONENT = 709  # Of a float64.


def _log_probabilities(
    model: _core.Model, window: list[int], first: int
) -> Iterator[NDArray[np.float64]]:
    """Gives the prediction of each token after position `first`."""
    if max(window) >= model.vocab_size:
        raise ValueError(f"the text has the id {max(window)}: expected below {model.vocab_size}")
    reader = _core.LogitReader(model, window[:-1], first)
    while (block := reader.next()).size:
        if not np.isfinite(block).all():
            raise ValueError(f"the model's logits are not finite in {model.dtype}")
        for logits in block.reshape(-1, model.vocab_size):
            row = logits.astype(np.float64) - logits.max()
            yield row - np.log(np.exp(row).sum())
