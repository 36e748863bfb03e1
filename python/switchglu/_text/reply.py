"""From a sequence's new tokens to its text."""

from collections.abc import Sequence

from .prompts import Prompt
from .reasoning import Delta, Splitter, choose_splitter, join
from .stops import Stops
from .tokenizer import Detokenizer, Tokenizer

_TEXTLESS = ("bos_token", "eos_token", "pad_token")


class Reply:
    """Detokenizes, sets reasoning apart, and looks for stop strings in the answer."""

    def __init__(
        self, tokenizer: Tokenizer, prompt: Prompt, stops: Sequence[str], ignore_eos: bool
    ) -> None:
        names = {tokenizer.named.get(name) for name in _TEXTLESS}
        self._textless = {token: name for token, name in tokenizer.control.items() if name in names}
        # Some checkpoints name the end of a turn only among the tokenizer's settings.
        self._eos_id = None if ignore_eos else tokenizer.eos_id
        is_chat = prompt.chat is not None
        self._detokenizer = Detokenizer(tokenizer, continues=not is_chat)
        self._splitter = choose_splitter(tokenizer, prompt.ids) if is_chat else Splitter({})
        self._stops = Stops(stops, {*self._textless.values(), *self._splitter.markers.values()})
        self.ids: list[int] = []
        self.reasoning_tokens = 0
        self.finish: str | None = None  # "stop" or "length", after which no token may be added.

    def add(self, token: int, finish: str | None) -> Delta:
        """Takes what `Batcher.step` gave."""
        self.ids.append(token)
        self.reasoning_tokens += self._splitter.is_reasoning
        self.finish = "stop" if token == self._eos_id else finish

        deltas = [] if self.finish == "stop" else self._split(token)
        if self.finish is not None:
            deltas.append(self._add_text(self._detokenizer.flush()))
            deltas.append(self._until_stop(self._splitter.flush()))
            deltas.append(Delta(content=self._stops.flush()))
        if self._stops.is_found:
            self.finish = "stop"
        return join(*deltas)

    def _split(self, token: int) -> list[Delta]:
        """A control token that marks nothing is a word of the answer, as Granite's <filename>."""
        marker = self._splitter.markers.get(token)
        name = marker or self._textless.get(token)
        if name is None:
            return [self._add_text(self._detokenizer.add(token))]
        unfinished = self._add_text(self._detokenizer.flush())
        marked = self._splitter.mark(marker) if marker else Delta()
        if marked is None:
            return [unfinished, self._add_text(self._detokenizer.add(token))]
        return [unfinished, self._until_stop(marked), Delta(content=self._stops.add_textless(name))]

    def _add_text(self, text: str) -> Delta:
        return self._until_stop(self._splitter.add(text))

    def _until_stop(self, delta: Delta) -> Delta:
        return Delta(delta.reasoning, self._stops.add(delta.content))
