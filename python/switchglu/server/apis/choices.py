"""What /v1/chat/completions and /v1/completions have in common."""

import json

from pydantic import Field

from ..completion import Choice, Completion, Event
from ..errors import ApiError
from ..request import MAX_CHOICES, Json
from .answer import Answer, new_id
from .bodies import Body, Flag, Int, Object, SamplingBody, refuse, validate


class _StreamOptions(Body):
    include_usage: Flag = None


class ChoicesBody(SamplingBody):
    max_tokens: Int = None
    n: Int = None
    stop: str | list[str] | None = Field(None, description="a string or a list of strings")
    stream_options: Object = None
    response_format: Object = None

    def stops(self) -> list[str]:
        return [self.stop] if self.stop and isinstance(self.stop, str) else list(self.stop or [])

    def count(self) -> int:
        if self.n is not None and not 1 <= self.n <= MAX_CHOICES:
            refuse("n", self.n, f"1 to {MAX_CHOICES}")
        return self.n or 1

    def includes_usage(self) -> bool:
        options = validate(_StreamOptions, self.stream_options or {}, "stream_options.")
        return bool(options.include_usage)


class ChoicesAnswer(Answer):
    _ID: str
    _WHOLE: str
    _CHUNK: str

    def __init__(self, model: str, completion: Completion, includes_usage: bool) -> None:
        super().__init__(model, completion)
        self._head = {"id": new_id(self._ID), "created": self._created, "model": model}
        self._includes_usage = includes_usage
        self._events: list[list[Event]] = [[] for _ in completion.choices]

    def add(self, event: Event) -> list[Json]:
        if not self._completion.request.stream:
            self._events[event.choice.index].append(event)
            return []
        has_news = any(event.delta) or event.calls or event.scores
        chunks = [self._chunk(event.choice, self._piece(event))] if has_news else []
        if event.is_last:
            chunks.append(self._chunk(event.choice, self._piece(Event(event.choice)), is_last=True))
        return chunks

    def closing(self) -> list[Json]:
        last = {**self._head, "object": self._CHUNK, "choices": [], "usage": self._usage()}
        return [last] if self._includes_usage else []

    def failure(self, error: ApiError) -> list[Json]:
        return [error.body()]

    def whole(self) -> Json:
        events = map(Event.join, self._events)
        choices = [self._choice(event.choice, self._all(event), is_last=True) for event in events]
        return {**self._head, "object": self._WHOLE, "choices": choices, "usage": self._usage()}

    def encode(self, chunks: list[Json], is_last: bool = False) -> bytes:
        lines = [*map(json.dumps, chunks), *["[DONE]"] * is_last]
        return "".join(f"data: {line}\n\n" for line in lines).encode()

    def _all(self, event: Event) -> Json:
        """Gives the fields of a whole choice."""
        raise NotImplementedError

    def _piece(self, event: Event) -> Json:
        raise NotImplementedError

    def _choice(self, choice: Choice, fields: Json, is_last: bool) -> Json:
        finish = choice.finish if is_last else None
        return {"index": choice.index, "logprobs": None, **fields, "finish_reason": finish}

    def _chunk(self, choice: Choice, fields: Json, is_last: bool = False) -> Json:
        chunk = {
            **self._head,
            "object": self._CHUNK,
            "choices": [self._choice(choice, fields, is_last)],
        }
        return chunk | {"usage": None} if self._includes_usage else chunk

    def _usage(self) -> Json:
        usage = self._completion.usage()
        return {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.new,
            "total_tokens": usage.prompt + usage.new,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
        }


def spell(token: bytes) -> str:
    """OpenAI writes a token that is not whole characters as its bytes."""
    try:
        return token.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token)
