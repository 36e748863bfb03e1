"""OpenAI's /v1/responses, without stored responses."""

import itertools
from functools import partial
from typing import Any

from pydantic import Field

from ...text import AnswerForm
from ..completion import Completion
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
from .chat import read_choice, read_function

_ITEMS = ("message", "reasoning", "function_call", "function_call_output")
_TEXTS = {
    "input_text": "text",
    "output_text": "text",
    "reasoning_text": "text",
    "summary_text": "text",
    "refusal": "refusal",
}
_EVENTS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


class _Body(SamplingBody):
    input: str | list[Any] = Field(description="a string or a list")
    instructions: String = None
    max_output_tokens: Int = None
    tools: Objects = None
    tool_choice: str | dict[Any, Any] | None = Field(None, description="a string or an object")
    parallel_tool_calls: Flag = None
    text: Object = None
    reasoning: Object = None
    chat_template_kwargs: Object = None
    include: list[str] | None = Field(None, description="a list of strings")
    stream_options: Object = None


class _Text(Body):
    format: Object = None


class _Reasoning(Body):
    effort: String = None


def read(members: Json) -> tuple[Request, Writer]:
    body = validate(_Body, members)
    # Reasoning is given, and taken back, as plain text.
    if not {*(body.include or [])} <= {"reasoning.encrypted_content"}:
        refuse("include", body.include, "nothing but reasoning.encrypted_content")
    validate(Body, body.stream_options or {}, "stream_options.")
    tools = []
    for name, tool in objects("tools", body.tools or []):
        check_kind(name, tool, ("function",))
        tools.append(read_function(name, tool))
    schema = read_format("text.format", validate(_Text, body.text or {}, "text.").format)
    form = AnswerForm(
        tools,
        read_choice(body.tool_choice, tools, None),
        body.parallel_tool_calls is not False,
        schema,
    )
    effort = validate(_Reasoning, body.reasoning or {}, "reasoning.").effort
    hints = (
        {} if effort is None else {"reasoning_effort": effort, "enable_thinking": effort != "none"}
    )

    messages = [{"role": "system", "content": body.instructions}] if body.instructions else []
    items = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    chat = Chat(messages + _read_items(items), body.chat_template_kwargs or {}, hints)
    sampling = body.sampling(token_limit("max_output_tokens", body.max_output_tokens) or MAX_TOKENS)
    settings = body.model_dump(
        include={"instructions", "max_output_tokens", "temperature", "top_p"}
    )
    settings |= {
        "tools": body.tools or [],
        "tool_choice": body.tool_choice or "auto",
        "parallel_tool_calls": form.is_parallel,
    }
    request = Request([chat], sampling, form=form, stream=bool(body.stream))
    return request, partial(_Answer, settings=settings)


def _read_items(items: list[Any]) -> list[Json]:
    """Successive items of the model's are one message."""
    messages: list[Json] = []
    for name, item in objects("input", items):
        kind = check_kind(name, item, _ITEMS, "message")
        if kind == "function_call_output":
            content = _text_of(f"{name}.output", item.get("output"))
            messages.append(
                {"role": "tool", "tool_call_id": string(name, item, "call_id"), "content": content}
            )
        elif kind == "message" and item.get("role") != "assistant":
            content = _text_of(f"{name}.content", item.get("content"))
            messages.append({"role": item.get("role"), "content": content})
        else:
            if not messages or messages[-1]["role"] != "assistant":
                messages.append(
                    {"role": "assistant", "content": "", "reasoning_content": "", "tool_calls": []}
                )
            if kind == "function_call":
                function = {key: string(name, item, key) for key in ("name", "arguments")}
                messages[-1]["tool_calls"].append(
                    {"id": string(name, item, "call_id"), "function": function}
                )
            else:
                key = "content" if kind == "message" else "reasoning_content"
                text = _text_of(f"{name}.content", item.get("content") or item.get("summary") or "")
                messages[-1][key] = "\n".join(filter(None, (messages[-1][key], text)))
    return messages


def _text_of(name: str, content: object) -> str:
    if isinstance(content, str):
        return content
    parts = objects(name, content)
    return "\n".join(
        string(own, part, _TEXTS[check_kind(own, part, (*_TEXTS,))]) for own, part in parts
    )


def _part(kind: str, text: str) -> Json:
    extras: Json = {"annotations": [], "logprobs": []} if kind == "text" else {}
    return {"type": _EVENTS[kind], "text": text, **extras}


class _Answer(BlockAnswer):
    def __init__(self, model: str, completion: Completion, settings: Json) -> None:
        super().__init__(model, completion)
        self._head = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": self._created,
            "model": model,
            "store": False,
            **settings,
        }
        self._numbers = itertools.count()

    def opening(self) -> list[Json]:
        response = self._response("in_progress")
        return [self._event(kind, response=response) for kind in ("created", "in_progress")]

    def closing(self) -> list[Json]:
        response = self.whole()
        return [self._event(response["status"], response=response)]

    def failure(self, error: ApiError) -> list[Json]:
        reason = {"code": "server_error", "message": str(error)}
        return [self._event("failed", response=self._response("failed") | {"error": reason})]

    def whole(self) -> Json:
        usage = self._completion.usage()
        response = self._response(self._status())
        if response["status"] == "incomplete":
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        response["usage"] = {
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
            "output_tokens": usage.new,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning},
            "total_tokens": usage.prompt + usage.new,
        }
        return response

    def _status(self) -> str:
        return "incomplete" if self._completion.choices[0].finish == "length" else "completed"

    def _response(self, status: str) -> Json:
        unknown = dict.fromkeys(("error", "incomplete_details", "usage"))
        return {**self._head, "status": status, "output": list(self._blocks), **unknown}

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _item_event(self, kind: str) -> Json:
        return self._event(
            f"output_item.{kind}", output_index=len(self._blocks) - 1, item=self._blocks[-1]
        )

    def _inner_event(self, kind: str, block: str, **fields: Any) -> Json:
        place = {"item_id": self._blocks[-1]["id"], "output_index": len(self._blocks) - 1}
        place |= {} if block == "call" else {"content_index": 0}
        if kind.startswith("output_text"):
            fields["logprobs"] = []
        return self._event(kind, **place, **fields)

    def _open(self, kind: str, name: str) -> list[Json]:
        item: Json
        if kind == "call":
            item = {
                "type": "function_call",
                "id": new_id("fc_"),
                "call_id": new_id("call_"),
                "name": name,
                "arguments": "",
            }
        elif kind == "text":
            item = {"type": "message", "id": new_id("msg_"), "role": "assistant", "content": []}
        else:
            item = {"type": "reasoning", "id": new_id("rs_"), "summary": [], "content": []}
        self._blocks.append(item | {"status": "in_progress"})
        events = [self._item_event("added")]
        if kind != "call":
            events.append(self._inner_event("content_part.added", kind, part=_part(kind, "")))
        return events

    def _delta(self, kind: str, text: str) -> list[Json]:
        return [self._inner_event(f"{_EVENTS[kind]}.delta", kind, delta=text)]

    def _close(self, kind: str, text: str) -> list[Json]:
        item, done = self._blocks[-1], f"{_EVENTS[kind]}.done"
        if kind == "call":
            events = [self._inner_event(done, kind, arguments=text, name=item["name"])]
            self._blocks[-1] = item | {"arguments": text, "status": "completed"}
        else:
            part = _part(kind, text)
            events = [
                self._inner_event(done, kind, text=text),
                self._inner_event("content_part.done", kind, part=part),
            ]
            self._blocks[-1] = item | {"content": [part], "status": self._status()}
        return [*events, self._item_event("done")]
