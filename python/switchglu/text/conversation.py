"""A request's messages and variables, as a chat template receives them."""

from __future__ import annotations

import re
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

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
    messages: dict[str, dict[str, str]]  # By their names in the request, such as "messages[0]".
    variables: dict[str, Any]
    drops_reasoning: bool  # By the model's convention, it does not see earlier turns' reasoning.
    template: str

    def map(self, visit: Visitor) -> dict[str, Any]:
        """Gives the template's variables, with each of the request's strings replaced."""
        messages = [self._map_message(name, each, visit) for name, each in self.messages.items()]
        variables = {
            name: self._map_value(value, (name,), visit) for name, value in self.variables.items()
        }
        fixed = {"messages": messages, "add_generation_prompt": True, "tools": None}
        return {"documents": None, **variables, **fixed}

    def _map_message(self, name: str, message: dict[str, str], visit: Visitor) -> dict[str, str]:
        may_drop = self.drops_reasoning and message["role"] == "assistant"
        optional = ("role", *(_REASONING_KEYS if may_drop else ()))
        return {
            visit(key, name, False): visit(text, f"{name}.{key[:100]}", key not in optional)
            for key, text in message.items()
        }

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
                self.messages.items(),
            )
        )
        if len(opening) < 2:
            return self
        joined = {"role": "system", "content": "\n\n".join(each["content"] for _, each in opening)}
        messages = {opening[0][0]: joined} | dict(list(self.messages.items())[len(opening) :])
        return replace(self, messages=messages)


def read_conversation(
    messages: object, variables: Mapping[str, object], template: str, has_reasoning_tokens: bool
) -> Conversation:
    given = {name: value for name, value in variables.items() if value is not None}
    if taken := _FIXED & given.keys():
        raise ValueError(f"the chat template's variable {min(taken)} cannot be set")
    documents = given.get("documents", [])
    if not (isinstance(documents, list) and all(isinstance(each, dict) for each in documents)):
        raise ValueError("documents is not a list of objects, such as [{'text': '...'}]")

    checked = read_messages(messages)
    splits_reasoning = False
    for tag, block in _LEADING_REASONING.items():
        if "reasoning_content" in template and tag in template:
            checked, splits_reasoning = [_split_reasoning(each, block) for each in checked], True
    named = {f"messages[{index}]": message for index, message in enumerate(checked)}
    return Conversation(named, given, has_reasoning_tokens or splits_reasoning, template)


def _split_reasoning(message: dict[str, str], block: re.Pattern[str]) -> dict[str, str]:
    """Moves an answer's opening `block` to reasoning_content.

    A template would do so itself, but it cannot see the tags once they are escaped.
    """
    is_answer = message["role"] == "assistant" and "reasoning_content" not in message
    if is_answer and (match := block.match(message["content"])):
        return message | {"reasoning_content": match[1].strip("\n"), "content": match[2]}
    return message


# Templates that do not know "developer" drop such a message in silence.
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
# These keys are a client's bookkeeping, and hold no words for the model.
_IGNORED = ("cache_control", "id", "status")


def read_messages(messages: object) -> list[dict[str, str]]:
    if not isinstance(messages, list) or not messages:
        raise ValueError(f"messages is {reprlib.repr(messages)}: expected a list of one or more")
    return [_message(f"messages[{index}]", each) for index, each in enumerate(messages)]


def _message(name: str, message: object) -> dict[str, str]:
    if not isinstance(message, dict):
        raise ValueError(f"{name} is {reprlib.repr(message)}: expected an object")
    role = message.get("role")
    if not isinstance(role, str) or role not in _ROLES:
        raise ValueError(f"{name}.role is {reprlib.repr(role)}: expected {', '.join(_ROLES)}")

    fields = _fields(message, "role", "content")
    content = message.get("content")
    if isinstance(content, list):
        content = "\n".join(_part(f"{name}.content[{n}]", part) for n, part in enumerate(content))
    if role == "assistant":
        texts = {"content": content, "refusal": fields.pop("refusal", None)}
        content = "\n".join(
            _string(f"{name}.{key}", text) for key, text in texts.items() if text not in (None, "")
        )
    # Any other text goes to the template under its own key, and must come out of it.
    for key, value in fields.items():
        if not isinstance(value, str):
            raise ValueError(f"{name}.{key[:100]} is not supported: expected only text")
    return {"role": _ROLES[role], "content": _string(f"{name}.content", content), **fields}


def _part(name: str, part: object) -> str:
    if not isinstance(part, dict):
        raise ValueError(f"{name} is {reprlib.repr(part)}: expected an object")
    if (kind := part.get("type")) not in ("text", "refusal"):
        raise ValueError(
            f"{name}.type is {reprlib.repr(kind)}: expected 'text', "
            "since images, video, audio and files are not supported"
        )
    if others := _fields(part, "type", kind):
        raise ValueError(f"{name}.{min(others)[:100]} is not supported: expected only {kind}")
    return _string(f"{name}.{kind}", part.get(kind))


def _fields(members: dict[str, Any], *known: str) -> dict[str, Any]:
    """Gives the members that hold something, apart from the `known` ones."""
    return {
        key: value
        for key, value in members.items()
        if key not in (*known, *_IGNORED) and value not in (None, "", [], {})
    }


def _string(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{name} is {reprlib.repr(value)}: expected a string")
    return value
