"""OpenAI's /v1/chat/completions."""

import json
from collections import Counter
from functools import partial
from typing import Any

from pydantic import Field

from ...text import AnswerForm, Tool, ToolCall, find_tool
from ..completion import Completion, Event
from ..request import Chat, Json, Request
from .answer import Writer, new_id
from .bodies import (
    MAX_TOKENS,
    Flag,
    Int,
    Object,
    Objects,
    String,
    check_kind,
    objects,
    read_format,
    refuse,
    token_limit,
    validate,
)
from .choices import ChoicesAnswer, ChoicesBody, spell


class _Body(ChoicesBody):
    messages: list[Any] = Field(description="a list")
    max_completion_tokens: Int = None
    chat_template_kwargs: Object = None
    reasoning_effort: String = None
    documents: list[Any] | None = Field(None, description="a list")
    tools: Objects = None
    tool_choice: str | dict[Any, Any] | None = Field(None, description="a string or an object")
    parallel_tool_calls: Flag = None
    logprobs: Flag = None
    top_logprobs: Int = None


def read(members: Json) -> tuple[Request, Writer]:
    body = validate(_Body, members)
    limits = [
        token_limit(name, getattr(body, name)) for name in ("max_completion_tokens", "max_tokens")
    ]
    if body.top_logprobs and not body.logprobs:
        refuse("logprobs", body.logprobs, "true, since there are top_logprobs")
    sampling = body.sampling(
        limits[0] or limits[1] or MAX_TOKENS, (body.top_logprobs or 0) if body.logprobs else None
    )
    tools = [_read_tool(name, tool) for name, tool in objects("tools", body.tools or [])]
    form = AnswerForm(
        tools,
        read_choice(body.tool_choice, tools, "function"),
        body.parallel_tool_calls is not False,
        read_format("response_format", body.response_format, "json_schema"),
    )
    chat = Chat(body.messages, _variables(body))
    request = Request([chat], sampling, body.stops(), form, body.count(), bool(body.stream))
    return request, partial(_Answer, includes_usage=body.includes_usage())


def _variables(body: _Body) -> Json:
    variables = body.chat_template_kwargs or {}
    for name in ("reasoning_effort", "documents"):
        if (value := getattr(body, name)) is not None:
            if variables.get(name) not in (None, value):
                refuse(name, value, f"the same as chat_template_kwargs.{name}")
            variables[name] = value
    return variables


def _read_tool(name: str, tool: Json) -> Tool:
    check_kind(name, tool, ("function",))
    if not isinstance(function := tool.get("function"), dict):
        refuse(f"{name}.function", function, "an object")
    return read_function(name, function)


def read_function(name: str, function: Json) -> Tool:
    return Tool.read(name, *map(function.get, ("name", "description", "parameters", "strict")))


def read_choice(choice: str | Json | None, tools: list[Tool], holder: str | None) -> Any:
    """A tool's name lies in the choice, or in its member `holder`."""
    if not isinstance(choice, dict):
        if choice not in (None, "auto", "none", "required"):
            refuse("tool_choice", choice, "auto, none, required or a function")
        return choice or "auto"
    check_kind("tool_choice", choice, ("function",))
    function = choice if holder is None else choice.get(holder)
    return find_tool(tools, function.get("name") if isinstance(function, dict) else None)


class _Answer(ChoicesAnswer):
    _ID, _WHOLE, _CHUNK = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, model: str, completion: Completion, includes_usage: bool) -> None:
        super().__init__(model, completion, includes_usage)
        self._calls_sent: Counter[int] = Counter()

    def opening(self) -> list[Json]:
        first = {"delta": {"role": "assistant", "content": ""}}
        return [self._chunk(choice, first) for choice in self._completion.choices]

    def _all(self, event: Event) -> Json:
        message: Json = {
            "role": "assistant",
            "content": event.delta.content or (None if event.calls else ""),
            "reasoning_content": event.delta.reasoning or None,
            "refusal": None,
        }
        if event.calls:
            message["tool_calls"] = [_write_call(call) for call in event.calls]
        return {"message": message, "logprobs": self._log_probs(event)}

    def _piece(self, event: Event) -> Json:
        first = self._calls_sent[event.choice.index]
        self._calls_sent[event.choice.index] += len(event.calls)
        fields = {
            "reasoning_content": event.delta.reasoning,
            "content": event.delta.content,
            "tool_calls": [
                {"index": n, **_write_call(call)} for n, call in enumerate(event.calls, first)
            ],
        }
        delta = {name: value for name, value in fields.items() if value}
        return {"delta": delta, "logprobs": self._log_probs(event)}

    def _log_probs(self, event: Event) -> Json | None:
        def entry(token: int, log_prob: float | None) -> Json:
            text = self._completion.bytes_of(token)
            return {"token": spell(text), "logprob": log_prob, "bytes": list(text)}

        content = [
            entry(score.token, score.log_prob)
            | {"top_logprobs": [entry(*each) for each in score.top]}
            for score in event.scores
        ]
        return {"content": content, "refusal": None} if content else None


def _write_call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": new_id("call_"), "type": "function", "function": function}
