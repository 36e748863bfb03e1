"""A request's messages and variables, as a chat template receives them."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

from .messages import read_messages

_FIXED = {"messages", "add_generation_prompt", "tools"}
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_DOCUMENT_LABELS = ("title", "doc_id", "id")
_LEADING_REASONING = re.compile(r"\s*<think>(.*?)</think>\n*(.*)", re.DOTALL)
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

    def with_one_system_message(self) -> "Conversation":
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
    splits_reasoning = "reasoning_content" in template and "</think>" in template
    if splits_reasoning:
        checked = [_split_reasoning(message) for message in checked]
    named = {f"messages[{index}]": message for index, message in enumerate(checked)}
    return Conversation(named, given, has_reasoning_tokens or splits_reasoning, template)


def _split_reasoning(message: dict[str, str]) -> dict[str, str]:
    """Moves an answer's opening <think> block to reasoning_content.

    Qwen3's template would do so itself, but it cannot see the tags once they are escaped.
    """
    is_answer = message["role"] == "assistant" and "reasoning_content" not in message
    if is_answer and (match := _LEADING_REASONING.match(message["content"])):
        return message | {"reasoning_content": match[1].strip("\n"), "content": match[2]}
    return message
