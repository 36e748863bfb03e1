"""The ways in which models set their reasoning apart from their answer."""

from typing import NamedTuple

from .stops import Stops
from .tokenizer import Tokenizer

_OPEN, _CLOSE = "<think>", "</think>"
_START, _CHANNEL, _MESSAGE, _END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"


class Delta(NamedTuple):
    """New text of each kind."""

    reasoning: str = ""
    content: str = ""


def join(*deltas: Delta) -> Delta:
    return Delta("".join(d.reasoning for d in deltas), "".join(d.content for d in deltas))


class Splitter:
    """Takes everything for the answer."""

    is_reasoning = False

    def add(self, text: str) -> Delta:
        return Delta(content=text)

    def mark(self, token: str) -> Delta:
        """Hears of a special token, which is not text."""
        return Delta()

    def flush(self) -> Delta:
        return Delta()


class ThinkTags(Splitter):
    """Qwen's way. A tag opens only at the start, and line breaks beside the tags are dropped."""

    def __init__(self, prompt: str) -> None:
        self.is_reasoning = prompt.rstrip().endswith(_OPEN)
        self._start: str | None = None if self.is_reasoning else ""  # Until it is clear what it is.
        self._after_tag = self.is_reasoning
        self._closing = Stops(["\n" + _CLOSE, _CLOSE])

    def add(self, text: str) -> Delta:
        if self._start is not None:
            text = self._start + text
            bare = text.lstrip()
            if bare.startswith(_OPEN):
                text = bare.removeprefix(_OPEN)
                self.is_reasoning = self._after_tag = True
            elif _OPEN.startswith(bare):
                self._start = text
                return Delta()
            self._start = None

        reasoning = ""
        if self.is_reasoning:
            reasoning = self._closing.add(self._trimmed(text))
            if self._closing.rest is None:
                return Delta(reasoning)
            text = self._closing.rest
            self.is_reasoning, self._after_tag = False, True
        return Delta(reasoning, self._trimmed(text))

    def mark(self, token: str) -> Delta:
        return self.add(token) if token in (_OPEN, _CLOSE) else Delta()

    def flush(self) -> Delta:
        return Delta(self._closing.flush(), self._start or "")

    def _trimmed(self, text: str) -> str:
        if self._after_tag:
            text = text.lstrip("\n")
            self._after_tag = not text
        return text


class Channels(Splitter):
    """gpt-oss's way: `<|start|>ROLE<|channel|>NAME<|message|>TEXT<|end|>`, again and again.

    The analysis channel is reasoning. Only special tokens count, and not text that spells them.
    """

    def __init__(self, prompt: str) -> None:
        self._header: str | None = None  # Between a marker and <|message|>.
        # A template may go on from the role to choose the channel.
        _, channel, rest = prompt.rpartition(_START)[2].partition(_CHANNEL)
        if channel:
            name, message, _ = rest.partition(_MESSAGE)
            self._header = name
            self.mark(message)

    def add(self, text: str) -> Delta:
        if self._header is not None:
            self._header += text
            return Delta()
        return Delta(reasoning=text) if self.is_reasoning else Delta(content=text)

    def mark(self, token: str) -> Delta:
        if token in (_START, _CHANNEL, _END):
            self._header, self.is_reasoning = "", False
        elif token == _MESSAGE and self._header is not None:
            self.is_reasoning = self._header.split()[:1] == ["analysis"]
            self._header = None
        return Delta()


def choose_splitter(tokenizer: Tokenizer, chat: str | None) -> Splitter:
    """For the reply to what a chat template gave. A continued prompt has no reasoning."""
    if chat is None:
        return Splitter()
    has_channels = all(tokenizer.find(mark) in tokenizer.special for mark in (_CHANNEL, _MESSAGE))
    return Channels(chat) if has_channels else ThinkTags(chat)
