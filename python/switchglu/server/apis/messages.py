"""Anthropic's /v1/messages."""

import json
import re
from typing import Any, Literal

from pydantic import Field

from ...text import AnswerForm, Tool, find_tool
from ..completion import Completion, Event
from ..errors import ApiError
from ..request import Chat, Json, Request
from .answer import BlockAnswer, Writer, new_id
from .bodies import (
    MAX_TOKENS,
    Body,
    Flag,
    Int,
    Object,
    Objects,
    SamplingBody,
    String,
    check_kind,
    objects,
    read_format,
    refuse,
    string,
    token_limit,
    validate,
)

# Claude Code starts its system prompt with this line, which changes with each request and so
# would defeat the prefix cache. It is meant for Anthropic's billing, not for the model.
_BILLING = re.compile(r"\Ax-anthropic-billing-header:.*\n?")
_BLOCKS = {
    "user": ("text", "tool_result"),
    "assistant": ("text", "thinking", "tool_use"),
    "system": ("text",),
}
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


class _Body(SamplingBody):
    messages: list[Any] = Field(description="a list")
    system: str | list[Any] | None = Field(None, description="a string or a list")
    max_tokens: Int = None
    stop_sequences: list[str] | None = Field(None, description="a list of strings")
    tools: Objects = None
    tool_choice: Object = None
    thinking: Object = None
    output_config: Object = None
    output_format: Object = None
    chat_template_kwargs: Object = None


class _Thinking(Body):
    type: Literal["enabled", "adaptive", "disabled"] = Field(
        description="enabled, adaptive or disabled"
    )
    budget_tokens: Int = None  # Only max_tokens ends the reasoning.


class _ToolChoice(Body):
    type: Literal["auto", "any", "none", "tool"] = Field(description="auto, any, none or tool")
    name: String = None
    disable_parallel_tool_use: Flag = None


class _Output(Body):
    effort: String = None
    format: Object = None


def read(members: Json) -> tuple[Request, Writer]:
    body = validate(_Body, members)
    tools = []
    for name, tool in objects("tools", body.tools or []):
        check_kind(name, tool, ("custom",), "custom")
        tools.append(
            Tool.read(name, *map(tool.get, ("name", "description", "input_schema", "strict")))
        )
    wish = validate(_ToolChoice, body.tool_choice or {"type": "auto"}, "tool_choice.")
    choice: Any = _CHOICES.get(wish.type) or find_tool(tools, wish.name)
    output = validate(_Output, body.output_config or {}, "output_config.")
    schema = read_format("output_config.format", output.format or body.output_format)
    form = AnswerForm(tools, choice, not wish.disable_parallel_tool_use, schema)

    hints: Json = {} if output.effort is None else {"reasoning_effort": output.effort}
    if body.thinking is not None:
        thinking = validate(_Thinking, body.thinking, "thinking.")
        hints["enable_thinking"] = thinking.type != "disabled"
    system = _BILLING.sub("", "\n".join(_texts_of("system", body.system or [])))
    messages = [{"role": "system", "content": system}] if system else []
    for name, message in objects("messages", body.messages):
        messages += _read_message(name, message)
    if messages and messages[-1]["role"] == "assistant":
        raise ApiError(
            400,
            "the last message is the assistant's, which is not continued: end with the user's",
            param="messages",
        )
    chat = Chat(messages, body.chat_template_kwargs or {}, hints)
    sampling = body.sampling(token_limit("max_tokens", body.max_tokens) or MAX_TOKENS)
    stops = body.stop_sequences or []
    return Request([chat], sampling, stops, form, stream=bool(body.stream)), _Answer


def _texts_of(name: str, content: object) -> list[str]:
    if isinstance(content, str):
        return [content]
    return [
        string(own, block, check_kind(own, block, ("text",)))
        for own, block in objects(name, content)
    ]


def _read_message(name: str, message: Json) -> list[Json]:
    """Each result of a tool is a message of its own."""
    role, content = string(name, message, "role"), message.get("content")
    if role not in _BLOCKS:
        refuse(f"{name}.role", role, "user or assistant")
    if isinstance(content, str):
        return [{"role": role, "content": content}]
    results, calls = [], []
    texts: dict[str, list[str]] = {"text": [], "thinking": []}
    for own, block in objects(f"{name}.content", content):
        kind = check_kind(own, block, _BLOCKS[role])
        if kind == "tool_result":
            result = "\n".join(_texts_of(f"{own}.content", block.get("content") or ""))
            result = f"Error: {result}" if block.get("is_error") else result
            call = string(own, block, "tool_use_id")
            results.append({"role": "tool", "tool_call_id": call, "content": result})
        elif kind == "tool_use":
            function = {"name": string(own, block, "name"), "arguments": block.get("input")}
            calls.append({"id": string(own, block, "id"), "function": function})
        else:
            texts[kind].append(string(own, block, kind))
    said = {
        "role": role,
        "content": "\n".join(texts["text"]),
        "reasoning_content": "\n".join(texts["thinking"]),
        "tool_calls": calls,
    }
    return results if results and not texts["text"] else [*results, said]


class _Answer(BlockAnswer):
    def __init__(self, model: str, completion: Completion) -> None:
        super().__init__(model, completion)
        self._head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": model}
        self._has_started = False

    def add(self, event: Event) -> list[Json]:
        """The stream starts with the first token, which tells how much was cached."""
        chunks = []
        if not self._has_started:
            self._has_started = True
            unknown: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
            message = {**self._head, **unknown, "usage": self._usage()}
            chunks.append({"type": "message_start", "message": message})
        return chunks + super().add(event)

    def closing(self) -> list[Json]:
        return [
            {"type": "message_delta", "delta": self._ending(), "usage": self._usage()},
            {"type": "message_stop"},
        ]

    def failure(self, error: ApiError) -> list[Json]:
        return [error.anthropic_body()]

    def whole(self) -> Json:
        return {**self._head, "content": self._blocks, **self._ending(), "usage": self._usage()}

    def _ending(self) -> Json:
        (choice,) = self._completion.choices
        reason = "stop_sequence" if choice.reply.stop else _STOP_REASONS[str(choice.finish)]
        return {"stop_reason": reason, "stop_sequence": choice.reply.stop}

    def _usage(self) -> Json:
        usage = self._completion.usage()
        return {
            "input_tokens": usage.prompt - usage.cached,
            "cache_read_input_tokens": usage.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.new,
        }

    def _event(self, kind: str, **fields: Any) -> list[Json]:
        return [{"type": f"content_block_{kind}", "index": len(self._blocks) - 1, **fields}]

    def _open(self, kind: str, name: str) -> list[Json]:
        empty: dict[str, Json] = {
            "reasoning": {"type": "thinking", "thinking": "", "signature": ""},
            "text": {"type": "text", "text": ""},
            "call": {"type": "tool_use", "id": new_id("toolu_"), "name": name, "input": {}},
        }
        self._blocks.append(empty[kind])
        return self._event("start", content_block=empty[kind])

    def _delta(self, kind: str, text: str) -> list[Json]:
        if kind == "call":
            return self._event("delta", delta={"type": "input_json_delta", "partial_json": text})
        key = self._blocks[-1]["type"]
        return self._event("delta", delta={"type": f"{key}_delta", key: text})

    def _close(self, kind: str, text: str) -> list[Json]:
        block = self._blocks[-1]
        self._blocks[-1] = block | (
            {"input": json.loads(text)} if kind == "call" else {block["type"]: text}
        )
        return self._event("stop")
