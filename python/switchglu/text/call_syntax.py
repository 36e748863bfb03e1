"""The ways in which models write their calls of tools. A chat template shows which is its model's.

A *block* starts at one of `openings`, and ends at any `closing` or else with the reply.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .tools import JSON, ToolCall

# It gets a tool's name, a parameter's name, and the argument's text.
Typing = Callable[[str, str, str], Any]


@dataclass(frozen=True)
class Syntax:
    telltale: str  # What the template has.
    openings: tuple[str, ...]
    closing: str | None

    def parse(self, block: str, typing: Typing) -> list[ToolCall]:
        """Takes what lies between the opening and the closing, or raises `ValueError`."""
        raise NotImplementedError

    def begins_call(self, block: str) -> bool:
        return block.startswith(("{", "["))


@dataclass(frozen=True)
class JsonCalls(Syntax):
    """`{"name": NAME, "arguments": {...}}`. Without a closing, a block is a list of those."""

    id_length: int | None = None  # Of the letters and digits that the template wants in an id.

    def parse(self, block: str, typing: Typing) -> list[ToolCall]:
        value = JSON.decode(block)
        calls = []
        for call in value if isinstance(value, list) else [value]:
            if not isinstance(call, dict) or not isinstance(call.get("name"), str):
                raise ValueError("a call has no name")
            if not call.keys() <= {"name", "arguments", "parameters", "id", "type"}:
                raise ValueError("a call has arguments beside its name")
            arguments = call.get("arguments", call.get("parameters", {}))
            calls.append(ToolCall(call["name"], read_arguments(arguments)))
        if not calls:
            raise ValueError("there is no call")
        return calls


def read_arguments(arguments: object) -> dict[str, Any]:
    """Takes an object, or its JSON."""
    if isinstance(arguments, str):
        arguments = JSON.decode(arguments.strip() or "{}")
    if not isinstance(arguments, dict):
        raise ValueError("the arguments are not an object")
    return arguments


@dataclass(frozen=True)
class TaggedCalls(Syntax):
    """Each argument lies between tags, a string as it is and anything else as JSON.

    The parts are spelled as the model writes them, with {} for a name.
    """

    start: str  # Of a block.
    call: tuple[str, str]  # Before and after its arguments.
    argument: tuple[str, str]  # Before and after a value.
    holds_several: bool = False  # Whether parallel calls share a block.

    def begins_call(self, block: str) -> bool:
        before_name = self.call[0].partition("{}")[0]
        return block.startswith(before_name) if before_name else self.telltale in block

    def parse(self, block: str, typing: Typing) -> list[ToolCall]:
        def loose(part: str) -> str:
            """Models vary the white space between tags."""
            return re.escape(part.strip()).replace("\\\n", r"\s*").replace(r"\{\}", r'([^<>"\n]+)')

        head, tail = (re.compile(rf"\s*{loose(part)}\s*") for part in self.call)
        before, after = self.argument
        key = re.compile(loose(before) + r"\n?" * before.endswith("\n"))
        # A value may spell its own closing tag, unless another part follows that.
        call_end = (
            rf"{tail.pattern}(?:\Z|{head.pattern})" if self.holds_several else rf"{tail.pattern}\Z"
        )
        value_end = re.compile(
            r"\n?" * after.startswith("\n") + rf"{loose(after)}\s*(?={key.pattern}|{call_end})"
        )

        calls: list[ToolCall] = []
        at = 0
        while not calls or at < len(block):
            name, at = _found(head.match(block, at))
            arguments = {}
            while match := key.match(block, at):
                if not (end := value_end.search(block, match.end())):
                    raise ValueError("a value has no end")
                parameter, at = match[1].strip(), end.end()
                arguments[parameter] = typing(name, parameter, block[match.end() : end.start()])
            _, at = _found(tail.match(block, at))
            calls.append(ToolCall(name, arguments))
        return calls


def _found(match: re.Match[str] | None) -> tuple[str, int]:
    if match is None:
        raise ValueError("a tag is missing")
    return (match[1].strip() if match.re.groups else ""), match.end()


@dataclass(frozen=True)
class QuotedCalls(Syntax):
    """`call:NAME{key:VALUE,...}`, like JSON but with bare keys, and a token around each string."""

    quote: str

    def begins_call(self, block: str) -> bool:
        return block.startswith("call:")

    def parse(self, block: str, typing: Typing) -> list[ToolCall]:
        if not (match := re.fullmatch(r"\s*call:([^\s{]+)\s*(\{.*)", block, re.DOTALL)):
            raise ValueError("a call has no name")
        quote = re.escape(self.quote)
        pieces = re.compile(
            rf"{quote}(?P<string>.*?){quote}"
            r'|"(?:[^"\\]|\\.)*"'
            r'|(?<=[{,])\s*(?P<key>[^\s"<{}\[\],:][^"<{}\[\],:]*)(?=:)'
            r"|(?P<null>\bNone\b)",
            re.DOTALL,
        )

        def as_json(piece: re.Match[str]) -> str:
            if piece.lastgroup is None:
                return piece[0]
            return "null" if piece.lastgroup == "null" else json.dumps(piece[piece.lastgroup])

        return [ToolCall(match[1], read_arguments(pieces.sub(as_json, match[2])))]


@dataclass(frozen=True)
class HarmonyCalls(Syntax):
    """A call is a message to `functions.NAME`, which reasoning.py finds. Its text is JSON."""


_TAGS = (("<tool_call>",), "</tool_call>")
_SYNTAXES = (
    HarmonyCalls("<|call|>", (), None),
    QuotedCalls("<|tool_call>", ("<|tool_call>",), "<tool_call|>", '<|"|>'),
    TaggedCalls(
        "<function=",
        *_TAGS,
        start="\n",
        call=("<function={}>\n", "</function>\n"),
        argument=("<parameter={}>\n", "\n</parameter>\n"),
    ),
    TaggedCalls(
        "<arg_key>",
        *_TAGS,
        start="",
        call=("{}\n", ""),
        argument=("<arg_key>{}</arg_key>\n<arg_value>", "</arg_value>\n"),
    ),
    TaggedCalls(
        "<minimax:tool_call>",
        ("<minimax:tool_call>",),
        "</minimax:tool_call>",
        start="\n",
        call=('<invoke name="{}">\n', "</invoke>\n"),
        argument=('<parameter name="{}">', "</parameter>\n"),
        holds_several=True,
    ),
    # Granite 3 often spells its token without the bars, in plain tokens.
    JsonCalls("<|tool_call|>", ("<|tool_call|>", "<tool_call>"), None),
    JsonCalls("[TOOL_CALLS]", ("[TOOL_CALLS]",), None, id_length=9),
    JsonCalls("<tool_call>", *_TAGS),
)


def find_syntax(template: str) -> Syntax | None:
    known = (syntax for syntax in _SYNTAXES if syntax.telltale in template)
    return next(known, None) if "tools" in template else None
