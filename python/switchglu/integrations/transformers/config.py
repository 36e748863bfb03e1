"""A checkpoint's JSON files as transformers' objects, which are stricter about them than we are."""

from __future__ import annotations

import dataclasses
import re
from typing import Any

import transformers

from ... import _core

_QUANTIZATION = ("quantization", "quantization_config")
_WITH_ROTARY_DIM = {
    each.name for each in _core.families() if each.mlx and "rotary_dim" in each.mlx.needs
}


def model_config(settings: dict[str, Any]) -> Any:
    """That of the unquantized model."""
    family = settings.get("model_type")
    if family is None:
        raise ValueError("config.json has no model_type: expected Hugging Face's or MLX's layout")
    if not isinstance(family, str) or family not in transformers.CONFIG_MAPPING:
        raise ValueError(f"transformers {transformers.__version__} has no model_type {family!r}")
    kind = transformers.CONFIG_MAPPING[family]
    try:
        return kind.from_dict(_mended(kind, _with_rotary_share(kind, settings)))
    except Exception as error:
        # Those of its validators share no base class.
        raise ValueError(f"transformers refuses config.json: {error}") from error


def model_class(config: Any) -> Any:
    """The one that wrote the checkpoint, whose names therefore fit. No remote code is run."""
    for name in config.architectures or ():
        kind = getattr(transformers, name, None)
        if getattr(kind, "config_class", None) is type(config):
            return kind
    for kinds in (
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
        transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    ):
        if type(config) in kinds:
            return kinds[type(config)]
    raise ValueError(f"transformers has no model that generates text for {config.model_type!r}")


def generation_config(settings: dict[str, Any]) -> Any:
    settings = {key: value for key, value in settings.items() if value is not None}
    for key, value in settings.items():
        if key.endswith(("_id", "_tokens", "_length", "top_k", "num_beams")):
            settings[key] = _whole(value)
    return transformers.GenerationConfig.from_dict(settings)


def _with_rotary_share(kind: Any, settings: dict[str, Any]) -> dict[str, Any]:
    """MiniMax-M2 is published with `rotary_dim`, which transformers 5.17 ignores."""
    levels = (settings, settings.get("rope_parameters") or {})
    is_stated = any(level.get("partial_rotary_factor") for level in levels)
    if kind.model_type not in _WITH_ROTARY_DIM or is_stated or not settings.get("rotary_dim"):
        return settings
    head_dim = settings.get("head_dim") or kind.head_dim
    return settings | {"partial_rotary_factor": settings["rotary_dim"] / head_dim}


def _mended(kind: Any, settings: dict[str, Any]) -> dict[str, Any]:
    """Without nulls that stand for absent keys, and with each number of its field's type."""
    fields = {field.name: str(field.type) for field in dataclasses.fields(kind)}
    mended = {}
    for key, value in settings.items():
        value = _untagged(value)
        annotation = fields.get(key) or fields.get(kind.attribute_map.get(key), "")
        types = set(re.findall(r"\w+", annotation))
        if key in _QUANTIZATION or (value is None and not types & {"None", "Optional"}):
            continue
        if isinstance(value, dict) and dataclasses.is_dataclass(kind.sub_configs.get(key)):
            value = _mended(kind.sub_configs[key], value)
        elif "float" not in types:
            value = _whole(value)
        elif "int" not in types and type(value) is int:
            value = float(value)
        mended[key] = value
    return mended


def _whole(value: Any) -> Any:
    if isinstance(value, list):
        return [_whole(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _untagged(value: Any) -> Any:
    """transformers 5 writes infinity as {"__float__": "Infinity"}."""
    if isinstance(value, list):
        return [_untagged(item) for item in value]
    is_tagged = isinstance(value, dict) and value.keys() == {"__float__"}
    return float(value["__float__"]) if is_tagged else value
