"""Messages in OpenAI's form, reduced to what every chat template reads."""

import reprlib

# Templates that do not know "developer" drop such a message in silence.
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
_PASSED_ON = ("name", "reasoning_content")
_REFUSED = ("tool_calls", "function_call", "audio", "images")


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
    for field in _REFUSED:
        if message.get(field):
            raise ValueError(f"{name}.{field} is not supported: expected only text")

    content = message.get("content")
    if isinstance(content, list):
        content = "\n".join(_part(f"{name}.content[{n}]", part) for n, part in enumerate(content))
    elif content is None and role == "assistant":
        content = message.get("refusal") or ""
    passed = {field: message[field] for field in _PASSED_ON if message.get(field) is not None}
    fields = {"role": _ROLES[role], "content": content, **passed}
    return {field: _string(f"{name}.{field}", value) for field, value in fields.items()}


def _part(name: str, part: object) -> str:
    if not isinstance(part, dict):
        raise ValueError(f"{name} is {reprlib.repr(part)}: expected an object")
    if (kind := part.get("type")) not in ("text", "refusal"):
        raise ValueError(
            f"{name}.type is {reprlib.repr(kind)}: expected 'text', "
            "since images, video, audio and files are not supported"
        )
    return _string(f"{name}.{kind}", part.get(kind))


def _string(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{name} is {reprlib.repr(value)}: expected a string")
    return value
