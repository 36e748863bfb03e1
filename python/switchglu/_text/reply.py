"""From a sequence's new tokens to its text."""

from collections.abc import Sequence

from .prompts import Prompt
from .reasoning import Delta, choose_splitter, join
from .stops import Stops
from .tokenizer import Detokenizer, Tokenizer


class Reply:
    """Detokenizes, sets reasoning apart, and looks for stop strings in the answer."""

    def __init__(
        self, tokenizer: Tokenizer, prompt: Prompt, stops: Sequence[str], ignore_eos: bool
    ) -> None:
        self._special = tokenizer.special
        # Some checkpoints name the end of a turn only among the tokenizer's settings.
        self._eos_id = None if ignore_eos else tokenizer.eos_id
        self._detokenizer = Detokenizer(tokenizer, continues=prompt.chat is None)
        self._splitter = choose_splitter(tokenizer, prompt.chat)
        self._stops = Stops(stops)
        self.ids: list[int] = []
        self.reasoning_tokens = 0
        self.finish: str | None = None  # "stop" or "length", after which no token may be added.

    def add(self, token: int, finish: str | None) -> Delta:
        """Takes what `Batcher.step` gave. End tokens and special tokens have no text."""
        self.ids.append(token)
        self.reasoning_tokens += self._splitter.is_reasoning
        self.finish = "stop" if token == self._eos_id else finish

        deltas = [] if self.finish == "stop" else self._split(token)
        if self.finish is not None:
            deltas += [self._splitter.add(self._detokenizer.flush()), self._splitter.flush()]
        reasoning, content = join(*deltas)

        content = self._stops.add(content)
        if self._stops.rest is not None:
            self.finish = "stop"
        elif self.finish is not None:
            content += self._stops.flush()
        return Delta(reasoning, content)

    def _split(self, token: int) -> list[Delta]:
        if token not in self._special:
            return [self._splitter.add(self._detokenizer.add(token))]
        held = self._splitter.add(self._detokenizer.flush())
        return [held, self._splitter.mark(self._special[token])]
