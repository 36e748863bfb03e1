"""Messages in the shape of OpenAI's chat completions, checked and made plain."""

import reprlib
from typing import Any

from .call_syntax import read_arguments

Message = dict[str, Any]
"""Its values are text, but for `tool_calls`."""

# Templates that do not know "developer" drop such a message in silence.
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
_ROLES |= {"tool": "tool"}
# These keys are a client's bookkeeping, and hold no words for the model.
_IGNORED = ("cache_control", "id", "status", "index", "parsed", "parsed_arguments")


def read_messages(messages: object) -> list[Message]:
    if not isinstance(messages, list) or not messages:
        raise ValueError(f"messages is {reprlib.repr(messages)}: expected a list of one or more")
    return [_message(f"messages[{index}]", each) for index, each in enumerate(messages)]


def _call(name: str, call: object) -> dict[str, Any]:
    """Templates want the arguments as an object."""
    function = call.get("function") if isinstance(call, dict) else None
    if (
        not isinstance(call, dict)
        or not isinstance(function, dict)
        or call.get("type", "function") != "function"
    ):
        raise ValueError(f"{name} is {reprlib.repr(call)}: expected the call of a function")
    try:
        arguments = read_arguments(function.get("arguments") or {})
    except (ValueError, RecursionError):
        raise ValueError(f"{name}.function.arguments is not the JSON of an object") from None
    return {
        "id": _string(f"{name}.id", call.get("id") or ""),
        "type": "function",
        "function": {
            "name": _string(f"{name}.function.name", function.get("name")),
            "arguments": arguments,
        },
    }


def _message(name: str, message: object) -> Message:
    if not isinstance(message, dict):
        raise ValueError(f"{name} is {reprlib.repr(message)}: expected an object")
    role = message.get("role")
    if not isinstance(role, str) or role not in _ROLES:
        raise ValueError(f"{name}.role is {reprlib.repr(role)}: expected {', '.join(_ROLES)}")

    fields = _fields(message, "role", "content")
    calls = fields.pop("tool_calls", []) if role == "assistant" else []
    if not isinstance(calls, list):
        raise ValueError(f"{name}.tool_calls is {reprlib.repr(calls)}: expected a list")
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
    if calls:
        fields["tool_calls"] = [
            _call(f"{name}.tool_calls[{n}]", each) for n, each in enumerate(calls)
        ]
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
