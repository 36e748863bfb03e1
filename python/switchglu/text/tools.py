"""Tools and their calls, whatever the API and the model's syntax."""

from __future__ import annotations

import json
import re
import reprlib
from dataclasses import dataclass, field
from typing import Any, Literal, NoReturn

Schema = dict[str, Any]

MAX_TOOLS = 512
_NAME = re.compile(r"[\w.-]{1,128}", re.ASCII)
_PYTHON_CONSTANTS = {"True": True, "False": False, "None": None}
_TYPES = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string"}
_TYPES |= {list: "array", dict: "object"}
_MAX_REFERENCES = 8


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: Schema
    is_strict: bool = False

    @classmethod
    def read(
        cls, where: str, name: object, description: object, schema: object, strict: object
    ) -> Tool:
        """`where` is its name in the request. Null stands for what is left out."""
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            _refuse(f"{where}'s name", name, "1 to 128 letters, digits, '_', '.' or '-'")
        if not isinstance(description, str | None):
            _refuse(f"{where}'s description", description, "a string")
        if not isinstance(strict, bool | None):
            _refuse(f"{where}'s strict", strict, "true or false")
        schema = {"type": "object", "properties": {}} if schema in (None, {}) else schema
        # Templates, and the syntaxes with a tag for each argument, look for properties at the top.
        if isinstance(schema, dict) and isinstance(target := _target(schema, schema), dict):
            schema = target | {key: value for key, value in schema.items() if key != "$ref"}
        if not isinstance(schema, dict) or schema.get("type", "object") != "object":
            _refuse(f"{where}'s schema", schema, "that of an object")
        if not isinstance(properties := schema.get("properties", {}), dict):
            _refuse(f"{where}'s properties", properties, "an object")
        if not isinstance(required := schema.get("required", []), list):
            _refuse(f"{where}'s required", required, "a list")
        return cls(name, description or "", schema, bool(strict))

    def for_template(self) -> dict[str, Any]:
        function = {
            "name": self.name,
            "description": self.description,
            "parameters": self.parameters,
        }
        return {"type": "function", "function": function}

    def schema_of(self, parameter: str) -> object:
        others = self.parameters.get("additionalProperties")
        return self.parameters.get("properties", {}).get(parameter, others)

    def types_of(self, parameter: str) -> set[str]:
        """Gives the JSON types that the schema names for it, which may be none."""
        return self._types_in(self.schema_of(parameter), _MAX_REFERENCES, set())

    def _types_in(self, schema: object, depth: int, seen: set[int]) -> set[str]:
        if not isinstance(schema, dict) or depth == 0 or id(schema) in seen:
            return set()
        seen.add(id(schema))
        if stated := schema.get("type"):
            return set(map(str, stated)) if isinstance(stated, list) else {str(stated)}
        values = [schema["const"]] if "const" in schema else schema.get("enum")
        if isinstance(values, list):
            return {_TYPES[type(value)] for value in values}
        choices = [schema.get(key) for key in ("anyOf", "oneOf", "allOf")]
        others = [each for choice in choices if isinstance(choice, list) for each in choice]
        others.append(_target(schema, self.parameters))
        return {kind for each in others for kind in self._types_in(each, depth - 1, seen)}


def _target(schema: Schema, whole: Schema) -> object:
    """Gives what its `$ref` points to, if anything."""
    target: object = whole
    for step in str(schema.get("$ref", "#/")).split("/")[1:]:
        target = target.get(step) if isinstance(target, dict) else None
    return target


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class AnswerForm:
    """What an answer may be, after any reasoning."""

    tools: list[Tool] = field(default_factory=list)
    choice: Literal["auto", "none", "required"] | Tool = "auto"
    is_parallel: bool = True
    schema: Schema | None = None  # Of an answer in words.

    def __post_init__(self) -> None:
        if len(self.tools) > MAX_TOOLS:
            raise ValueError(f"there are {len(self.tools)} tools: expected at most {MAX_TOOLS}")
        if len({tool.name for tool in self.tools}) < len(self.tools):
            raise ValueError("two tools have the same name")
        if self.must_call and not self.tools:
            raise ValueError("tool_choice asks for a call, but there are no tools")

    @property
    def must_call(self) -> bool:
        return self.choice not in ("auto", "none")

    @property
    def callable_tools(self) -> list[Tool]:
        if isinstance(self.choice, Tool):
            return [self.choice]
        return [] if self.choice == "none" else self.tools

    @property
    def calls_once(self) -> bool:
        return not self.is_parallel or isinstance(self.choice, Tool)

    @property
    def is_constrained(self) -> bool:
        """Whether it takes a grammar."""
        if self.schema is not None or any(tool.is_strict for tool in self.tools):
            return True
        return bool(self.tools) and self.choice != "auto"


def find_tool(tools: list[Tool], name: object) -> Tool:
    if (found := next((tool for tool in tools if tool.name == name), None)) is None:
        _refuse("tool_choice's name", name, "that of one of the tools")
    return found


def _finite(text: str) -> float:
    if abs(number := float(text)) < float("inf"):
        return number
    raise ValueError(f"{text:.100} is not a finite number")


JSON = json.JSONDecoder(parse_float=_finite, parse_constant=_finite, strict=False)
"""It takes the line breaks that a model leaves in a string, and nothing that JSON cannot hold."""


def typed(text: str, types: set[str]) -> Any:
    """Gives the value of an argument without quotes. A string keeps all its text."""
    word = text.strip()
    try:
        value = _PYTHON_CONSTANTS[word] if word in _PYTHON_CONSTANTS else JSON.decode(word)
    except (ValueError, RecursionError):
        return text
    if "string" not in types:
        return value
    kind = _TYPES[type(value)]
    return value if kind != "string" and types & {kind, kind.replace("integer", "number")} else text


def _refuse(name: str, value: object, expected: str) -> NoReturn:
    raise ValueError(f"{name} is {reprlib.repr(value)}: expected {expected}")
