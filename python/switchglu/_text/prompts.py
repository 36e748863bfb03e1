"""From text or messages to a prompt's ids."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from .messages import read_messages
from .template import ChatTemplate, find_template
from .tokenizer import Tokenizer

_CHARACTERS_FOR_A_TOKEN = 16  # Several times what prose takes.
_SHORT_TEXT = 1 << 16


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
        folder = path if path.is_dir() else path.parent
        self.tokenizer = Tokenizer(folder)
        source = find_template(folder, self.tokenizer.config)
        self._template = None if source is None else ChatTemplate(source)

    def raw(self, text: str, max_length: int | None = None) -> Prompt:
        """With the start token that the tokenizer adds, unless the text spells it."""
        start = self.tokenizer.named.get("bos_token")
        return Prompt(self._encode(text, not (start and text.startswith(start)), max_length))

    def chat(
        self,
        messages: object,
        variables: Mapping[str, object] | None = None,
        max_length: int | None = None,
    ) -> Prompt:
        """Opens the assistant's turn. The template alone decides on a start token."""
        if self._template is None:
            raise ValueError("the model has no chat template: use --raw or /v1/completions")
        fixed = {
            "messages": read_messages(messages),
            "add_generation_prompt": True,
            "tools": None,
            "documents": None,
        }
        if taken := fixed.keys() & (variables or {}).keys():
            raise ValueError(f"the chat template's variable {min(taken)} cannot be set")
        text = self._template.render({**self.tokenizer.named, **(variables or {}), **fixed})
        return Prompt(self._encode(text, False, max_length), chat=text)

    def close(self) -> None:
        if self._template is not None:
            self._template.close()

    def _encode(self, text: str, add_special: bool, max_length: int | None) -> list[int]:
        if max_length is not None:
            # Megabytes take seconds to encode, and their start is enough to refuse them. A cut
            # changes only the tokens near it, which the factor of two covers.
            size = max(_SHORT_TEXT, _CHARACTERS_FOR_A_TOKEN * max_length)
            while size < len(text):
                if len(self.tokenizer.encode(text[:size])) > 2 * max_length:
                    raise PromptTooLongError(f"more than {max_length}", max_length)
                size *= 2
        ids = self.tokenizer.encode(text, add_special=add_special)
        if max_length is not None and len(ids) >= max_length:
            raise PromptTooLongError(len(ids), max_length)
        return ids
