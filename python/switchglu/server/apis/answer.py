"""What the server asks of an API's answer, and the shape that two of them share."""

import json
import time
import uuid
from collections.abc import Callable

from ..completion import Completion, Event
from ..errors import ApiError
from ..request import Json


def new_id(prefix: str) -> str:
    return f"{prefix}{uuid.uuid4().hex}"


class Answer:
    """It is given every event, whether it is streamed or not. Each method returns its chunks."""

    def __init__(self, model: str, completion: Completion) -> None:
        self._model, self._completion = model, completion
        self._created = int(time.time())

    def opening(self) -> list[Json]:
        return []

    def add(self, event: Event) -> list[Json]:
        raise NotImplementedError

    def closing(self) -> list[Json]:
        return []

    def failure(self, error: ApiError) -> list[Json]:
        """Ends a stream whose status has been sent."""
        raise NotImplementedError

    def whole(self) -> Json:
        raise NotImplementedError

    def encode(self, chunks: list[Json], is_last: bool = False) -> bytes:
        """Makes server-sent events of them."""
        return "".join(f"event: {c['type']}\ndata: {json.dumps(c)}\n\n" for c in chunks).encode()


Writer = Callable[[str, Completion], Answer]


class BlockAnswer(Answer):
    """It is a list of blocks: runs of reasoning, runs of text, and calls. One is open at a time."""

    def __init__(self, model: str, completion: Completion) -> None:
        super().__init__(model, completion)
        self._blocks: list[Json] = []
        self._kind: str | None = None
        self._pieces: list[str] = []

    def add(self, event: Event) -> list[Json]:
        chunks = []
        for kind, text in zip(("reasoning", "text"), event.delta, strict=True):
            if text:
                chunks += self._begin(kind) if kind != self._kind else []
                chunks += self._extend(text)
        for call in event.calls:
            chunks += self._begin("call", call.name)
            chunks += self._extend(json.dumps(call.arguments, ensure_ascii=False))
            chunks += self._end()
        return chunks + self._end() if event.is_last else chunks

    def _begin(self, kind: str, name: str = "") -> list[Json]:
        chunks = self._end()
        self._kind = kind
        return chunks + self._open(kind, name)

    def _extend(self, text: str) -> list[Json]:
        self._pieces.append(text)
        return self._delta(str(self._kind), text)

    def _end(self) -> list[Json]:
        kind, text, self._kind, self._pieces = self._kind, "".join(self._pieces), None, []
        return [] if kind is None else self._close(kind, text)

    def _open(self, kind: str, name: str) -> list[Json]:
        """Appends to `_blocks`. `name` is that of a call's tool."""
        raise NotImplementedError

    def _delta(self, kind: str, text: str) -> list[Json]:
        raise NotImplementedError

    def _close(self, kind: str, text: str) -> list[Json]:
        """Replaces the last block with the whole one."""
        raise NotImplementedError
