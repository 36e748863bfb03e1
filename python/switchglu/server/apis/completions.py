"""OpenAI's /v1/completions."""

import codecs
from functools import partial
from typing import Any, Literal

from pydantic import Field

from ...text import AnswerForm, Delta
from ..completion import Completion, Event, Score
from ..request import MAX_CHOICES, Input, Json, Request
from .answer import Writer
from .bodies import Flag, read_format, refuse, token_limit, validate
from .choices import ChoicesAnswer, ChoicesBody, spell

_USUAL_TOKENS = 16  # OpenAI's default.


class _Body(ChoicesBody):
    prompt: str | list[Any] = Field(description="a string or a list")
    echo: Flag = None
    logprobs: int | Literal[False] | None = Field(None, description="a whole number")


def read(members: Json) -> tuple[Request, Writer]:
    body = validate(_Body, members)
    only_echoes = body.echo and body.max_tokens == 0
    limit = 0 if only_echoes else token_limit("max_tokens", body.max_tokens) or _USUAL_TOKENS
    top = None if body.logprobs is False else body.logprobs
    sampling = body.sampling(limit, top, bool(body.echo) and top is not None)
    prompts, count = _read_prompts(body.prompt), body.count()
    if len(prompts) * count > MAX_CHOICES:
        refuse("prompt", body.prompt, f"at most {MAX_CHOICES} choices for all prompts together")
    form = AnswerForm(schema=read_format("response_format", body.response_format, "json_schema"))
    request = Request(prompts, sampling, body.stops(), form, count, bool(body.stream))
    return request, partial(_Answer, includes_usage=body.includes_usage(), echoes=bool(body.echo))


def _read_prompts(value: str | list[Any]) -> list[Input]:
    def is_one(prompt: object) -> bool:
        return isinstance(prompt, str) or (
            isinstance(prompt, list) and set(map(type, prompt)) <= {int}
        )

    if is_one(value):
        return [value]
    if not all(map(is_one, value)):
        refuse("prompt", value, "a string, a list of token ids, or a list of those")
    return list(value)


class _Offsets:
    """Counts the characters before each token."""

    def __init__(self, start: int) -> None:
        self._count = start
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")

    def take(self, token: bytes) -> int:
        before, self._count = self._count, self._count + len(self._utf8.decode(token))
        return max(before, 0)


class _Answer(ChoicesAnswer):
    _ID, _WHOLE, _CHUNK = "cmpl-", "text_completion", "text_completion"

    def __init__(
        self, model: str, completion: Completion, includes_usage: bool, echoes: bool
    ) -> None:
        super().__init__(model, completion, includes_usage)
        self._echoes = echoes
        self._offsets: dict[int, _Offsets] = {}  # Of the choices that have begun.

    def add(self, event: Event) -> list[Json]:
        choice = event.choice
        if choice.index not in self._offsets:
            has_scores = self._completion.request.sampling.log_probs is not None
            prompt = self._completion.text_of(choice) if self._echoes or has_scores else ""
            start = len(prompt)
            if self._echoes and has_scores:
                # A tokenizer may have put a start token or a space ahead of the text.
                spelled = b"".join(map(self._completion.bytes_of, choice.prompt.ids))
                start = min(start - len(spelled.decode(errors="replace")), 0)
            self._offsets[choice.index] = _Offsets(start)
            if self._echoes:
                # Nothing predicts the first token.
                first = [Score(choice.prompt.ids[0], None, [])] * has_scores
                event = Event.join([Event(choice, Delta(content=prompt), scores=first), event])
        return super().add(event)

    def _all(self, event: Event) -> Json:
        return self._piece(event)

    def _piece(self, event: Event) -> Json:
        if not event.scores:
            return {"text": event.delta.content}
        bytes_of, offsets = self._completion.bytes_of, self._offsets[event.choice.index]

        def top_of(score: Score) -> dict[str, float] | None:
            if score.log_prob is None:
                return None
            top: dict[str, float] = {}
            for token, log_prob in [*score.top, (score.token, score.log_prob)]:
                top.setdefault(spell(bytes_of(token)), log_prob)
            return top

        log_probs = {
            "tokens": [spell(bytes_of(score.token)) for score in event.scores],
            "token_logprobs": [score.log_prob for score in event.scores],
            "top_logprobs": [top_of(score) for score in event.scores],
            "text_offset": [offsets.take(bytes_of(score.token)) for score in event.scores],
        }
        return {"text": event.delta.content, "logprobs": log_probs}
