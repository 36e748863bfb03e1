"""A request's messages and variables, as a chat template receives them."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

from .call_syntax import Syntax
from .messages import Message, read_messages
from .tool_history import Named, adapt_history
from .tools import Tool

_FIXED = {"messages", "add_generation_prompt", "tools"}
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_DOCUMENT_LABELS = ("title", "doc_id", "id")
# These find an answer's opening block, by the closing tag that a template looks for.
_LEADING_REASONING = {
    "</think>": re.compile(r"\s*<think>(.*?)</think>\n*(.*)", re.DOTALL),
    "<channel|>": re.compile(r"\s*<\|channel>thought(.*?)<channel\|>\n*(.*)", re.DOTALL),
}
_WORD = re.compile(r"[\w-]{1,32}", re.ASCII)
_MAX_DEPTH = 32

# It gets a string, the string's name in the request, and whether the model must receive it.
Visitor = Callable[[str, str, bool], str]


@dataclass(frozen=True)
class Conversation:
    messages: Named  # Their names are such as "messages[0]".
    variables: dict[str, Any]
    drops_reasoning: bool  # By the model's convention, it does not see earlier turns' reasoning.
    template: str
    tools: Sequence[Tool] = ()
    # What starts the list of an answer's calls, where the template leaves those to its content.
    calls_opening: str | None = None

    def map(self, visit: Visitor) -> dict[str, Any]:
        """Gives the template's variables, with each of the request's strings replaced."""
        messages = [self._map_message(name, each, visit) for name, each in self.messages]
        variables = {
            name: self._map_value(value, (name,), visit) for name, value in self.variables.items()
        }
        tools = [self._map_tool(f"tools[{n}]", tool, visit) for n, tool in enumerate(self.tools)]
        fixed = {"messages": messages, "add_generation_prompt": True, "tools": tools or None}
        return {"documents": None, **variables, **fixed}

    def _map_message(self, name: str, message: Message, visit: Visitor) -> Message:
        role = message["role"]
        optional = [
            "role",
            *(_REASONING_KEYS if self.drops_reasoning and role == "assistant" else ()),
        ]
        optional += ["name", "tool_call_id"] if role == "tool" else []
        mapped: Message = {
            visit(key, name, False): visit(text, f"{name}.{key[:100]}", key not in optional)
            for key, text in message.items()
            if key != "tool_calls"
        }
        calls = [
            call
            | {
                "id": visit(call["id"], name, False),
                "function": _map_json(call["function"], f"{name}.tool_calls", True, visit),
            }
            for call in message.get("tool_calls", [])
        ]
        if calls and self.calls_opening is not None:
            functions = [call["function"] for call in calls]
            mapped["content"] += self.calls_opening + json.dumps(functions, ensure_ascii=False)
        elif calls:
            mapped["tool_calls"] = calls
        return mapped

    def _map_tool(self, name: str, tool: Tool, visit: Visitor) -> dict[str, Any]:
        """Templates write only what they know of a schema."""
        described = replace(
            tool,
            name=visit(tool.name, f"{name}'s name", True),
            description=visit(tool.description, f"{name}'s description", True),
            parameters=_map_json(tool.parameters, name, False, visit),
        )
        return described.for_template()

    def _map_value(self, value: object, path: tuple[str | int, ...], visit: Visitor) -> object:
        if len(path) > _MAX_DEPTH:
            raise ValueError(f"the variable {path[0]!s:.100} is nested more than {_MAX_DEPTH} deep")
        if isinstance(value, list):
            return [self._map_value(each, (*path, i), visit) for i, each in enumerate(value)]
        if isinstance(value, dict):
            return {
                visit(key, "", False): self._map_value(each, (*path, key), visit)
                for key, each in value.items()
            }
        name = "".join(f"[{step}]" if isinstance(step, int) else f".{step[:100]}" for step in path)
        if path[0] != "documents":
            if not isinstance(value, str):
                return value
            return visit(value, name[1:], not self._is_setting(str(path[-1]), value))
        if value is None:
            return value
        document = self.variables["documents"][path[1]]
        is_label = path[-1] in _DOCUMENT_LABELS and any(
            each for key, each in document.items() if key not in _DOCUMENT_LABELS
        )
        # A number keeps its type unless the visitor marks it.
        visited = visit(str(value), name[1:], not is_label)
        return value if visited == str(value) else visited

    def _is_setting(self, key: str, value: str) -> bool:
        """A template may compare a setting such as "high", and never write it."""
        if key not in self.template:
            return key in self.variables  # A variable that is never read has its own refusal.
        compares_key = rf"""\b{re.escape(key[:100])}\b['"\]\s]*(\|\s*\w+\s*)*(==|!=|(not )?in\b)"""
        spells_value = f"""['"]{re.escape(value[:32])}['"]"""
        return bool(
            _WORD.fullmatch(value) and re.search(f"{compares_key}|{spells_value}", self.template)
        )

    def texts(self) -> list[tuple[str, str]]:
        """Gives the name and the text of everything that the model must receive."""
        found = []

        def collect(text: str, name: str, is_required: bool) -> str:
            if is_required and text.strip():
                found.append((name, text))
            return text

        self.map(collect)
        return found

    def with_one_system_message(self) -> Conversation:
        """Joins the opening system messages, for a template that reads only the first."""
        opening = list(
            takewhile(
                lambda item: item[1]["role"] == "system" and len(item[1]) == 2,
                self.messages,
            )
        )
        if len(opening) < 2:
            return self
        joined = {"role": "system", "content": "\n\n".join(each["content"] for _, each in opening)}
        messages = [(opening[0][0], joined), *self.messages[len(opening) :]]
        return replace(self, messages=messages)


def read_conversation(
    messages: object,
    variables: Mapping[str, object],
    template: str,
    has_reasoning_tokens: bool,
    tools: Sequence[Tool],
    syntax: Syntax | None,
) -> Conversation:
    if tools and syntax is None:
        raise ValueError(
            "the model's chat template has no tools, or none in a syntax that is known"
        )
    given = {name: value for name, value in variables.items() if value is not None}
    if taken := _FIXED & given.keys():
        raise ValueError(f"the chat template's variable {min(taken)} cannot be set")
    documents = given.get("documents", [])
    if not (isinstance(documents, list) and all(isinstance(each, dict) for each in documents)):
        raise ValueError("documents is not a list of objects, such as [{'text': '...'}]")

    checked = [_rename_reasoning(each, template) for each in read_messages(messages)]
    splits_reasoning = False
    for tag, block in _LEADING_REASONING.items():
        if "reasoning_content" in template and tag in template:
            checked, splits_reasoning = [_split_reasoning(each, block) for each in checked], True
    named = adapt_history([(f"messages[{n}]", each) for n, each in enumerate(checked)], syntax)
    opening = syntax.telltale if syntax and "tool_calls" not in template else None
    return Conversation(
        named, given, has_reasoning_tokens or splits_reasoning, template, tools, opening
    )


def _rename_reasoning(message: Message, template: str) -> Message:
    """Clients and templates have several names for an answer's reasoning."""
    read = [key for key in _REASONING_KEYS if re.search(rf"""\.{key}\b|['"]{key}['"]""", template)]
    given = [key for key in _REASONING_KEYS if key in message]
    if message["role"] != "assistant" or not read or not given or {*read} & {*given}:
        return message
    return {key: text for key, text in message.items() if key != given[0]} | {
        read[0]: message[given[0]]
    }


def _map_json(value: object, name: str, is_required: bool, visit: Visitor, depth: int = 0) -> Any:
    if depth > 2 * _MAX_DEPTH:
        raise ValueError(f"{name} is nested more than {2 * _MAX_DEPTH} deep")
    if isinstance(value, list):
        return [_map_json(each, name, is_required, visit, depth + 1) for each in value]
    if isinstance(value, dict):
        return {
            visit(key, name, False): _map_json(each, name, is_required, visit, depth + 1)
            for key, each in value.items()
        }
    return visit(value, name, is_required) if isinstance(value, str) else value


def _split_reasoning(message: Message, block: re.Pattern[str]) -> Message:
    """Moves an answer's opening `block` to reasoning_content.

    A template would do so itself, but it cannot see the tags once they are escaped.
    """
    is_answer = message["role"] == "assistant" and "reasoning_content" not in message
    if is_answer and (match := block.match(message["content"])):
        return message | {"reasoning_content": match[1].strip("\n"), "content": match[2]}
    return message
