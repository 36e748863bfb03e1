"""From a sequence's new tokens to its text."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from .call_finder import CallFinder
from .marks import any_of
from .prompts import Prompt
from .reasoning import Delta, Harmony, Splitter, choose_splitter, join
from .tokenizer import Detokenizer, Tokenizer

_TEXTLESS = ("bos_token", "eos_token", "pad_token")


class Reply:
    """Detokenizes, sets reasoning and calls apart, and looks for stop strings in the answer."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Prompt,
        stops: Sequence[str],
        ignore_eos: bool,
        finder: CallFinder | None = None,
    ) -> None:
        names = {tokenizer.named.get(name) for name in _TEXTLESS}
        self._textless = {token: name for token, name in tokenizer.control.items() if name in names}
        # Some checkpoints name the end of a turn only among the tokenizer's settings.
        self._eos_id = None if ignore_eos else tokenizer.eos_id
        is_chat = prompt.chat is not None
        self._detokenizer = Detokenizer(tokenizer, continues=not is_chat)
        self._splitter = choose_splitter(tokenizer, prompt.ids) if is_chat else Splitter({})
        self._stops = Stops(stops, {*self._textless.values(), *self._splitter.markers.values()})
        self._finder = finder
        if finder is not None and isinstance(self._splitter, Harmony):
            self._splitter.take_call = finder.take_message
        self.calls = [] if finder is None else finder.calls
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
            if self._finder is not None and not self._stops.is_found:
                deltas.append(
                    Delta(content=self._stops.add(self._finder.flush(self.finish == "length")))
                )
        if self._stops.is_found or (self._finder is not None and self._finder.is_done):
            self.finish = "stop"
        if self.finish is not None:
            deltas.append(Delta(content=self._stops.flush()))
        return join(*deltas)

    @property
    def stop(self) -> str | None:
        """It is the stop string that has ended the reply, if any."""
        return self._stops.found

    def _split(self, token: int) -> list[Delta]:
        """A control token that marks nothing is a word of the answer, as Granite's <filename>."""
        if (
            self._finder is not None
            and token in self._finder.openings
            and not self._splitter.is_reasoning
        ):
            unfinished = self._add_text(self._detokenizer.flush())
            self._splitter.begin_answer()
            return [unfinished, Delta(content=self._stops.add(self._finder.open(token)))]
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
        words = delta.content if self._finder is None else self._finder.add(delta.content)
        return Delta(delta.reasoning, self._stops.add(words))


MAX_STOPS = 16
MAX_STOP_LENGTH = 256
_FIRST_SURROGATE = 0xD800


class Stops:
    """Passes text on up to the stop that ends first, however the text is cut into pieces.

    A stop may also spell `textless` tokens. Each of those is then matched as a lone surrogate,
    which no decoded text holds, so that a stop matches either all of the token or none of it.
    """

    def __init__(self, stops: Sequence[str], textless: Collection[str] = ()) -> None:
        if len(stops) > MAX_STOPS:
            raise ValueError(f"stop has {len(stops)} strings: expected at most {MAX_STOPS}")
        for stop in stops:
            if not 1 <= len(stop) <= MAX_STOP_LENGTH:
                raise ValueError(
                    f"a stop string has {len(stop)} characters: expected 1 to {MAX_STOP_LENGTH}"
                )
        spelled = {token for token in textless if any(token in stop for stop in stops)}
        self._symbols = {token: chr(code) for code, token in enumerate(spelled, _FIRST_SURROGATE)}
        self._hide_symbols = dict.fromkeys(map(ord, self._symbols.values()))
        tokens = any_of(spelled)
        self._stops = {tokens.sub(lambda m: self._symbols[m[0]], stop): stop for stop in stops}
        self._stops |= {stop: stop for stop in stops}
        self._held = ""
        self.found: str | None = None

    @property
    def is_found(self) -> bool:
        return self.found is not None

    def add(self, piece: str) -> str:
        """Holds back an ending that may be the start of a stop."""
        if self.is_found:
            return ""
        text = self._held + piece
        spans = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if spans:
            end, start = min(spans)
            self._held, self.found = "", self._stops[text[start:end]]
        else:
            start = next(at for at in range(len(text) + 1) if self._may_start(text[at:]))
            self._held = text[start:]
        return text[:start].translate(self._hide_symbols)

    def add_textless(self, token: str) -> str:
        return self.add(self._symbols.get(token, ""))

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held.translate(self._hide_symbols)

    def _may_start(self, ending: str) -> bool:
        return not ending or any(stop.startswith(ending) for stop in self._stops)
