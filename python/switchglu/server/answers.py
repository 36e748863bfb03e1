"""The JSON of a completion, whole or in chunks."""

import time
import uuid
from typing import Any

from ..text import Delta, Reply

Json = dict[str, Any]


class Answer:
    """For /v1/completions."""

    _ID, _WHOLE, _CHUNK = "cmpl", "text_completion", "text_completion"

    def __init__(self, model: str, prompt_tokens: int, reply: Reply, include_usage: bool) -> None:
        self._head = {
            "id": f"{self._ID}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }
        self._prompt_tokens = prompt_tokens
        self._reply = reply
        self._include_usage = include_usage

    def response(self, text: Delta) -> Json:
        choices = [self._choice(self._all(text))]
        return {**self._head, "object": self._WHOLE, "choices": choices, "usage": self._usage()}

    def first_chunks(self) -> list[Json]:
        return []

    def chunks(self, text: Delta) -> list[Json]:
        """For text that the reply has just given, which may be none or its last."""
        chunks = []
        if any(text):
            chunks.append(self._chunk(self._piece(text)))
        if self._reply.finish is not None:
            chunks.append(self._chunk(self._piece(Delta()), is_last=True))
            if self._include_usage:
                chunks.append(chunks[-1] | {"choices": [], "usage": self._usage()})
        return chunks

    def _all(self, text: Delta) -> Json:
        return {"text": text.content}

    def _piece(self, text: Delta) -> Json:
        return {"text": text.content}

    def _choice(self, fields: Json, is_last: bool = True) -> Json:
        finish = self._reply.finish if is_last else None
        return {"index": 0, **fields, "logprobs": None, "finish_reason": finish}

    def _chunk(self, fields: Json, is_last: bool = False) -> Json:
        chunk = {**self._head, "object": self._CHUNK, "choices": [self._choice(fields, is_last)]}
        return chunk | {"usage": None} if self._include_usage else chunk

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": len(self._reply.ids),
            "total_tokens": self._prompt_tokens + len(self._reply.ids),
            "completion_tokens_details": {"reasoning_tokens": self._reply.reasoning_tokens},
        }


class ChatAnswer(Answer):
    """For /v1/chat/completions."""

    _ID, _WHOLE, _CHUNK = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def first_chunks(self) -> list[Json]:
        return [self._chunk({"delta": {"role": "assistant", "content": ""}})]

    def _all(self, text: Delta) -> Json:
        return {
            "message": {
                "role": "assistant",
                "content": text.content,
                "reasoning_content": text.reasoning or None,
                "refusal": None,
            }
        }

    def _piece(self, text: Delta) -> Json:
        fields = {"reasoning_content": text.reasoning, "content": text.content}
        return {"delta": {name: value for name, value in fields.items() if value}}
