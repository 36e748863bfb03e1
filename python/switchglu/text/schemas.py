"""What a grammar needs to know of a JSON schema, which llguidance compiles."""

import json
from typing import Any

from .tools import Schema, Tool

_NOTES = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema", "$id"}
_DEFINITIONS = {"$defs", "definitions"}
_OF_ARGUMENTS = {"type", "properties", "required", "additionalProperties"}


def is_bare_string(schema: object) -> bool:
    """Whether it is any string, or one of a list. Only those can be written without quotes."""
    if not isinstance(schema, dict) or not schema.keys() <= {"type", "enum", *_NOTES}:
        return False
    values = schema.get("enum", [""])
    is_text = isinstance(values, list) and {*map(type, values)} == {str}
    return is_text and schema.get("type") == "string"


def split_arguments(tool: Tool) -> list[tuple[str, Any, bool]]:
    """Gives each parameter's name, its own schema, and whether it is required."""
    whole = tool.parameters
    if others := whole.keys() - _OF_ARGUMENTS - _DEFINITIONS - _NOTES if tool.is_strict else ():
        raise ValueError(
            f"the tool {tool.name} has {min(others)[:100]} at the top of its schema, which this "
            "model's syntax for calls cannot be held to"
        )
    if '"$ref": "#"' in json.dumps(whole):
        raise ValueError(f"the tool {tool.name} refers to its whole schema: put that under $defs")
    required = [str(name) for name in whole.get("required", [])]
    shared: Schema = {key: whole[key] for key in _DEFINITIONS & whole.keys()}
    schemas = {name: {} for name in required} | whole.get("properties", {})
    ordered = dict.fromkeys([*whole.get("properties", {}), *required])
    return [
        (
            name,
            own if is_bare_string(own) or not isinstance(own, dict) else shared | own,
            name in required,
        )
        for name in ordered
        if (own := schemas[name]) is not False
    ]
