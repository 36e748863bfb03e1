"""The ways in which models set their reasoning apart from their answer.

Only token ids mark reasoning. Text that spells a marker is text.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

from .tokenizer import THINK_TAGS, Tokenizer

_THOUGHT_TAGS = ("<|channel>", "<channel|>")
_THOUGHT = "thought\n"
_OPENINGS = (THINK_TAGS[0], _THOUGHT_TAGS[0])
_START, _CHANNEL, _MESSAGE = "<|start|>", "<|channel|>", "<|message|>"
_HARMONY = (_START, _CHANNEL, _MESSAGE, "<|end|>", "<|call|>", "<|return|>")
_CHANNEL_NAMES = ("analysis", "commentary", "final")
_TO = "to="
_TO_FUNCTION = "to=functions."
_PEOPLE = ("to=all", "to=user")  # Any other recipient is a tool.
_RECIPIENT = re.compile(rf"{_TO}[^\s<]+")
_HEADER_WORDS = ("assistant", *_CHANNEL_NAMES, _RECIPIENT.pattern, r"<\|constrain\|>\w*")
_HEADER = re.compile(rf"\s*(?:(?:{'|'.join(_HEADER_WORDS)})\s*)*")


class Delta(NamedTuple):
    """New text of each kind."""

    reasoning: str = ""
    content: str = ""


def join(*deltas: Delta) -> Delta:
    return Delta("".join(d.reasoning for d in deltas), "".join(d.content for d in deltas))


class Splitter:
    """Takes everything for the answer."""

    def __init__(self, markers: dict[int, str]) -> None:
        self.markers = markers  # The spellings of the tokens that it may act on, by their ids.
        self.is_reasoning = False
        self.must_reason = False  # The prompt leaves the model no way to skip its reasoning.

    def add(self, text: str) -> Delta:
        return Delta(reasoning=text) if self.is_reasoning else Delta(content=text)

    def mark(self, marker: str) -> Delta | None:
        """Takes one of `markers`. Gives None if it marks nothing here, and so is text."""
        return None

    def begin_answer(self) -> None:
        """Is told of a token that only an answer has."""

    def flush(self) -> Delta:
        return Delta()


class ThinkTags(Splitter):
    """Qwen's way. A tag opens only at the start, and line breaks beside the tags are dropped."""

    def __init__(self, markers: dict[int, str], tokenizer: Tokenizer, prompt: list[int]) -> None:
        super().__init__(markers)
        last = next((token for token in reversed(prompt) if tokenizer.decode([token]).strip()), -1)
        self.is_reasoning = self.must_reason = markers.get(last) in _OPENINGS
        self.may_open = last not in markers  # A template turns reasoning off with an empty block.
        self._after_tag = self.is_reasoning
        self._held = ""  # White space that a tag may follow.

    def add(self, text: str) -> Delta:
        if self.may_open and not text.strip():
            self._held += text
            return Delta()
        text, self._held, self.may_open = self._held + text, "", False
        if self._after_tag:
            text = text.lstrip("\n")
            self._after_tag = not text
        if self.is_reasoning and text.endswith("\n"):
            text, self._held = text[:-1], "\n"
        return super().add(text)

    def mark(self, marker: str) -> Delta | None:
        if not (self.may_open if marker in _OPENINGS else self.is_reasoning):
            return None
        self.is_reasoning = marker in _OPENINGS
        self._held, self.may_open, self._after_tag = "", False, True
        return Delta()

    def begin_answer(self) -> None:
        self._held, self.may_open, self._after_tag = "", False, False

    def flush(self) -> Delta:
        return super().add(self._held)


class ThoughtChannel(ThinkTags):
    """Gemma 4's way, which has other tags, and the line `thought` after the first."""

    def __init__(self, markers: dict[int, str], tokenizer: Tokenizer, prompt: list[int]) -> None:
        super().__init__(markers, tokenizer, prompt)
        self._name: str | None = "" if self.is_reasoning else None  # What may still be that line.

    def add(self, text: str) -> Delta:
        if self._name is not None:
            self._name += text
            if self._name != _THOUGHT and _THOUGHT.startswith(self._name):
                return Delta()
            text, self._name = self._name.removeprefix(_THOUGHT), None
        return super().add(text)

    def mark(self, marker: str) -> Delta | None:
        if (marked := super().mark(marker)) is not None:
            self._name = "" if self.is_reasoning else None
        return marked


class Harmony(Splitter):
    """gpt-oss's way: `<|start|>ROLE<|channel|>NAME<|message|>TEXT<|end|>`, again and again.

    The analysis channel is reasoning. So is a message to a tool, whose header has `to=NAME` on
    either side of the channel, unless `take_call` takes it: the user can then see that it was sent.
    """

    def __init__(self, markers: dict[int, str], tokenizer: Tokenizer, prompt: list[int]) -> None:
        super().__init__(markers)
        self._header: str | None = ""  # None within a message's text.
        self._spoken: set[bool] = set()  # The values of `is_reasoning` that have had text.
        self._lead = ""  # It goes before the message's first text.
        self._has_marker = False
        self.take_call: Callable[[str, str], bool] | None = None  # It gets a name and the text.
        self._call: list[str] | None = None  # The same, of the open message.
        # A template may go on from the role to choose the channel.
        names = [markers.get(token) for token in prompt]
        length = names[::-1].index(_START) if _START in names else 0
        opening = prompt[len(prompt) - length :]
        if any(token in markers for token in opening):
            self._has_marker = True
            for token in opening:
                if token in markers:
                    self.mark(markers[token])
                else:
                    self.add(tokenizer.decode([token]))
            self._spoken.clear()
        self.must_reason = self._header is not None or self.is_reasoning

    @property
    def is_in_message(self) -> bool:
        return self._header is None

    def add(self, text: str) -> Delta:
        if self._call is not None:
            self._call[1] += text
            return Delta()
        if self._header is not None:
            self._header += text
            # A reply that starts with neither a marker nor a recipient has no header.
            if self._has_marker or _TO.startswith(self._header.lstrip()[: len(_TO)]):
                return Delta()
            text, self._header = self._header, None
        if text:
            text, self._lead = self._lead + text, ""
            self._spoken.add(self.is_reasoning)
        return super().add(text)

    def mark(self, marker: str) -> Delta | None:
        self._has_marker = True
        if self._call is not None and marker in (_CHANNEL, _MESSAGE):
            return None
        if marker == _CHANNEL:
            self._header = f"{self._header or ''} "
            return Delta()
        if marker == _MESSAGE:
            if self._header is None:
                return None
            is_to_tool = _TO in self._header
            rest = self._end_header()
            # One more word is a content type, such as json. Several are prose about the markers.
            return self.add(rest) if len(rest.split()) > 1 and not is_to_tool else Delta()
        unfinished = self.flush()
        self._header, self.is_reasoning = "", False
        return unfinished

    def flush(self) -> Delta:
        """Gives the words of a message whose <|message|> the model left out."""
        if self._call is not None and self.take_call is not None:
            (name, text), self._call = self._call, None
            if self.take_call(name, text):
                return Delta()
            self.is_reasoning = True
            return self.add(text)
        if self._header is None:
            return Delta()
        if not self._has_marker and _TO not in self._header:
            return Delta(content=self._header)
        has_channel = any(name in self._header for name in _CHANNEL_NAMES)
        rest = self._end_header()
        is_cut_off = any(name.startswith(rest) for name in ("assistant", *_CHANNEL_NAMES))
        return Delta() if is_cut_off and not has_channel else join(self.add(rest), self.flush())

    def _end_header(self) -> str:
        """Opens the message. Gives what the header has after its role, channel and recipient."""
        header = self._header or ""
        rest = _HEADER.sub("", header, count=1)
        tools = [name for name in _RECIPIENT.findall(header) if name not in _PEOPLE]
        is_analysis = "analysis" in header.removesuffix(rest)
        self._header, self.is_reasoning = None, is_analysis or bool(tools)
        self._lead = "\n" if self.is_reasoning in self._spoken else ""
        self._lead += "".join(f"{tool} " for tool in tools)
        if self.take_call is not None and tools and tools[0].startswith(_TO_FUNCTION):
            self._call, self.is_reasoning = [tools[0].removeprefix(_TO_FUNCTION), ""], False
        return rest


def choose_splitter(tokenizer: Tokenizer, prompt: list[int]) -> Splitter:
    """For the reply to what a chat template gave."""

    def find(names: tuple[str, ...]) -> dict[int, str]:
        return {token: name for name in names if (token := tokenizer.find(name)) is not None}

    if {_CHANNEL, _MESSAGE} <= {*(markers := find(_HARMONY)).values()}:
        return Harmony(markers, tokenizer, prompt)
    if len(markers := find(THINK_TAGS)) == len(THINK_TAGS):
        return ThinkTags(markers, tokenizer, prompt)
    if len(markers := find(_THOUGHT_TAGS)) == len(_THOUGHT_TAGS):
        return ThoughtChannel(markers, tokenizer, prompt)
    return Splitter({})
