"""From text or messages to a prompt's ids."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from .._files import home_of
from . import marks
from .call_finder import CallFinder
from .call_syntax import find_syntax
from .conversation import Conversation, read_conversation
from .grammar import write_grammar
from .reasoning import Splitter, choose_splitter
from .template import ChatTemplate, Rendering, find_template
from .tokenizer import THINK_TAGS, Tokenizer
from .tools import AnswerForm, Tool

_CHUNK = 1 << 16  # The characters of a long text that are counted at a time.
_TOKENS_FOR_A_CUT = 64  # More than the tokens that cutting a text can add.
_CHARACTERS_FOR_A_TOKEN = 4  # About what prose takes.
# Clients send these to any model. They change nothing where the model does as they ask anyway.
_REASONING_ON = {"enable_thinking": True, "thinking": True}
_REASONING_OFF = {"enable_thinking": False, "thinking": False, "reasoning_effort": "none"}


class PromptTooLongError(ValueError):
    def __init__(self, count: object, max_length: int) -> None:
        super().__init__(
            f"the prompt has {count} tokens: expected fewer than {max_length}, "
            "the most in a sequence with its answer"
        )


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    chat: str | None = None  # What the template gave. None for a prompt that is continued.


class Prompter:
    """A checkpoint's tokenizer and chat template. Any number of threads may use it.

    Given a `max_length`, its methods refuse a prompt that leaves no room for an answer.
    """

    def __init__(self, path: Path) -> None:
        home = home_of(path)
        self.tokenizer = Tokenizer(home)
        source = find_template(home, self.tokenizer.config)
        self._template = None if source is None else ChatTemplate(source)
        self._syntax = find_syntax(source or "")
        self._control = marks.any_of(self.tokenizer.control.values())
        # Templates cut messages at the think tags, whether or not those are tokens.
        self._escaped = marks.any_of({*self.tokenizer.control.values(), *THINK_TAGS})

    def raw(self, text: str, max_length: int | None = None, *, adds_start: bool = True) -> Prompt:
        """With the start token that the tokenizer adds, unless the text spells it."""
        self._refuse_long_text(text, max_length)
        start = self.tokenizer.named.get("bos_token")
        ids = self.tokenizer.encode(
            text, add_special=adds_start and not (start and text.startswith(start))
        )
        return Prompt(_fitting(ids, max_length))

    def chat(
        self,
        messages: object,
        variables: Mapping[str, object] | None = None,
        max_length: int | None = None,
        *,
        tools: Sequence[Tool] = (),
        hints: Mapping[str, object] | None = None,
    ) -> Prompt:
        """Opens the assistant's turn. Only the template writes control tokens, a start token too.

        It refuses a request of which the template would drop any text. `hints` are further
        variables, which the template may leave unread.
        """
        if self._template is None:
            raise ValueError("the model has no chat template: use --raw or /v1/completions")
        reasons = choose_splitter(self.tokenizer, []).markers != {}
        source = self._template.source
        hints = {name: value for name, value in (hints or {}).items() if name in source}
        given = {**hints, **(variables or {})}
        conversation = read_conversation(messages, given, source, reasons, tools, self._syntax)
        self._refuse_long_text("\n".join(text for _, text in conversation.texts()), max_length)

        try:
            rendering = self._render_marked(conversation)
        except ValueError:
            # gpt-oss's template drops a second system message, and Mixtral's raises an error.
            if (joined := conversation.with_one_system_message()) is conversation:
                raise
            rendering = self._render_marked(joined)

        parts = [marks.unmark(part) for part in self._control.split(rendering.text)]
        text = "".join(parts)
        self._refuse_long_text(text, max_length)
        # The tokenizer itself encodes an ordinary conversation, exactly as in transformers.
        ids, written = self.tokenizer.encode(text), len(parts) // 2
        encoded = sum(token in self.tokenizer.control for token in ids)
        if max(encoded, len(self._control.findall(text))) > written:
            ids = self.tokenizer.encode_parts(parts)
        self._refuse_unread(conversation.variables, [*rendering.variables, *hints], ids)
        return Prompt(_fitting(ids, max_length), chat=text)

    def shown_tools(self, form: AnswerForm) -> list[Tool]:
        """Tools that may not be called stay in the prompt, and so in the cache, where a grammar can
        bar the token that opens a call.
        """
        openings = () if self._syntax is None else self._syntax.openings
        is_spelled = not {*openings} <= {*self.tokenizer.control.values()}
        return [] if form.choice == "none" and is_spelled else form.tools

    def call_finder(self, form: AnswerForm) -> CallFinder | None:
        """Makes one for a `Reply`, if that may have calls."""
        if self._syntax is None or not form.callable_tools:
            return None
        return CallFinder(self._syntax, form, self.tokenizer)

    def grammar(self, form: AnswerForm, prompt: Prompt) -> str:
        splitter = (
            Splitter({}) if prompt.chat is None else choose_splitter(self.tokenizer, prompt.ids)
        )
        return write_grammar(form, self._syntax, splitter, self.tokenizer)

    def close(self) -> None:
        if self._template is not None:
            self._template.close()

    def _render_marked(self, conversation: Conversation) -> Rendering:
        """Gives a rendering with `marks` in it, and refuses one that lacks any of the texts."""
        numbers = itertools.count()

        def escape(text: str, name: str = "", is_required: bool = False) -> str:
            return marks.escape(text, self._escaped)

        def tag(text: str, name: str, is_required: bool) -> str:
            is_tagged = is_required and text.strip()
            return marks.tag(escape(text), next(numbers)) if is_tagged else escape(text)

        escaped = self._render(conversation.map(escape))
        tagged = self._render(conversation.map(tag))
        texts = conversation.texts()
        if dropped := marks.find_dropped(tagged.text, [escape(text) for _, text in texts]):
            name, _ = texts[dropped[0]]
            raise ValueError(f"the model's chat template would drop {name}, or a part of it")
        # Tags keep two texts from spelling a control token together. But they must not change the
        # prompt, as they do where a template looks at how a message starts.
        return tagged if marks.untag(tagged.text) == escaped.text else escaped

    def _render(self, variables: dict[str, object]) -> Rendering:
        assert self._template is not None
        try:
            return self._template.render({**self.tokenizer.named, **variables})
        except ValueError as error:  # A template may quote a message in its error.
            raise ValueError(marks.unmark(str(error))) from None

    def _refuse_unread(self, given: dict[str, object], read: list[str], ids: list[int]) -> None:
        must_reason = choose_splitter(self.tokenizer, ids).must_reason
        met = _REASONING_ON if must_reason else _REASONING_OFF
        for name, value in given.items():
            if name not in read and value not in (met.get(name), "", [], {}):
                raise ValueError(f"the model's chat template does not read {name[:100]}")

    def _refuse_long_text(self, text: str, max_length: int | None) -> None:
        """Encoding takes over 200 bytes for a character, so a long text is counted in chunks."""
        if max_length is None or len(text) <= max(_CHUNK, _CHARACTERS_FOR_A_TOKEN * max_length):
            return
        count = 0
        for start in range(0, len(text), _CHUNK):
            count += len(self.tokenizer.encode(text[start : start + _CHUNK])) - _TOKENS_FOR_A_CUT
            if count > max_length:
                raise PromptTooLongError(f"more than {max_length}", max_length)


def _fitting(ids: list[int], max_length: int | None) -> list[int]:
    if max_length is not None and len(ids) >= max_length:
        raise PromptTooLongError(len(ids), max_length)
    return ids
