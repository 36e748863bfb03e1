"""The one request that every API is translated to."""

from dataclasses import dataclass, field
from typing import Any

from .._model import Sampling
from ..text import AnswerForm

Json = dict[str, Any]

MAX_CHOICES = 128


@dataclass(frozen=True)
class Chat:
    messages: list[Any]  # In the shape of OpenAI's chat completions.
    variables: Json = field(default_factory=dict)  # For the template.
    hints: Json = field(default_factory=dict)  # The same, but it may leave them unread.


@dataclass(frozen=True)
class Text:
    """Unlike a string, it gets no start token."""

    text: str


Input = Chat | Text | str | list[int]


@dataclass(frozen=True)
class Request:
    prompts: list[Input]
    sampling: Sampling  # Its max_tokens may be 0, for an echo.
    stops: list[str] = field(default_factory=list)
    form: AnswerForm = field(default_factory=AnswerForm)
    n: int = 1  # Choices for each prompt.
    stream: bool = False
