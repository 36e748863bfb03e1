"""What a grammar needs to know of a JSON schema, which llguidance compiles."""

import json
from typing import Any

from .tools import Schema, Tool

_NOTES = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema", "$id"}
_DEFINITIONS = {"$defs", "definitions"}
_OF_ARGUMENTS = {"type", "properties", "required", "additionalProperties"}
_EXACT = 1 << 53  # llguidance keeps a number in a double.
MAX_PROPERTIES = 256


def is_bare_string(schema: object, is_strict: bool) -> bool:
    """Whether it is written without quotes, where only a list of values can be enforced."""
    if not isinstance(schema, dict) or schema.get("type") != "string":
        return False
    values = schema.get("enum", [""])
    is_text = isinstance(values, list) and {*map(type, values)} == {str}
    return is_text and (not is_strict or schema.keys() <= {"type", "enum", *_NOTES})


def takes_any_names(tool: Tool) -> bool:
    """Whether its schema describes the arguments in another way than by listing them."""
    whole = tool.parameters
    is_open = whole.get("additionalProperties", False) is not False or _unusual(tool)
    return bool(is_open) and not whole.get("properties")


def for_llguidance(schema: Any) -> Any:
    """Narrows the bounds that llguidance would round, and refuses what it cannot hold."""
    if isinstance(schema, list):
        return list(map(for_llguidance, schema))
    if type(schema) is int and abs(schema) > _EXACT:
        raise ValueError(f"a schema has the number {schema}: expected at most 2^53")
    if not isinstance(schema, dict):
        return schema
    own = {}
    for key, value in schema.items():
        if key in ("properties", *_DEFINITIONS) and isinstance(value, dict):
            if key == "properties" and len(value) > MAX_PROPERTIES:
                raise ValueError(
                    f"an object has {len(value)} properties: expected at most {MAX_PROPERTIES}"
                )
            own[key] = {name: for_llguidance(each) for name, each in value.items()}
        elif key in ("maximum", "exclusiveMaximum") and isinstance(value, int | float):
            own[key] = for_llguidance(min(value, _EXACT))
        elif key in ("minimum", "exclusiveMinimum") and isinstance(value, int | float):
            own[key] = for_llguidance(max(value, -_EXACT))
        else:
            own[key] = value if key in _NOTES else for_llguidance(value)
    return own


def _unusual(tool: Tool) -> set[str]:
    return tool.parameters.keys() - _OF_ARGUMENTS - _DEFINITIONS - _NOTES


def split_arguments(tool: Tool) -> list[tuple[str, Any, bool]]:
    """Gives each parameter's name, its own schema, and whether it is required."""
    whole = tool.parameters
    if tool.is_strict and (_unusual(tool) or takes_any_names(tool)):
        keyword = min(_unusual(tool), default="additionalProperties")
        raise ValueError(
            f"the tool {tool.name} has {keyword[:100]} at the top of its schema, which this "
            "model's syntax for calls cannot be held to"
        )
    if '"$ref": "#"' in json.dumps(whole):
        raise ValueError(f"the tool {tool.name} refers to its whole schema: put that under $defs")
    required = [str(name) for name in whole.get("required", [])]
    shared: Schema = {key: whole[key] for key in _DEFINITIONS & whole.keys()}
    schemas = {name: {} for name in required} | whole.get("properties", {})
    ordered = dict.fromkeys([*whole.get("properties", {}), *required])

    def standing_alone(own: Any) -> Any:
        is_json = isinstance(own, dict) and not is_bare_string(own, tool.is_strict)
        return shared | own if is_json else own

    allowed = (name for name in ordered if schemas[name] is not False)
    return [(name, standing_alone(schemas[name]), name in required) for name in allowed]
