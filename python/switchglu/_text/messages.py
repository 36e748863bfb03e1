"""Messages in OpenAI's form, reduced to what every chat template reads."""

import reprlib
from typing import Any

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
