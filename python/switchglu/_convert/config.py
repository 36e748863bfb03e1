"""config.json as mlx-lm reads it: with the keys of transformers 4, and none left to a default."""

from __future__ import annotations

import copy
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from .._arguments import whole
from .families import Family, family_of

_DROPPED = ("_name_or_path", "compression_config", "quantization", "quantization_config")
_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts")
_GLOBAL = {"head_dim": "global_head_dim", "num_key_value_heads": "num_global_key_value_heads"}
_COUNT = re.compile(
    r"(n|num)_.*|.*_(dim|embeddings|group|id|rank|replace|size|step|window|freq|layers)"
)


class Config:
    """`text` is the part of `whole` that describes the decoder."""

    def __init__(self, source: Mapping[str, Any]) -> None:
        self.family: Family = family_of(source)
        self.whole = copy.deepcopy(dict(source))
        self.text: dict[str, Any] = self.whole
        if self.family.root:
            for key in ("audio_config", "vision_config"):
                self.whole.pop(key, None)
            self.text = self._object("text_config")
        for key in _DROPPED:
            self.whole.pop(key, None)
            self.text.pop(key, None)
        for key, value in self.text.items():
            if _COUNT.fullmatch(key) and isinstance(value, float) and value.is_integer():
                self.text[key] = int(value)

        self.layers = self._count("num_hidden_layers")
        self._spell_rope()
        self._spell_layers()
        heads = self._count("num_attention_heads")
        self._head_size = self._count("hidden_size") // heads
        defaults = {
            "head_dim": self._head_size,
            "num_key_value_heads": heads,
            "rms_norm_eps": 1e-6,
            "rope_theta": 1e4,
            self.family.experts_key: next(filter(None, map(self.text.get, _EXPERTS)), None),
        }
        self._fill((defaults | dict(self.family.defaults)).items())
        self.is_tied = any(part.get("tie_word_embeddings") for part in (self.whole, self.text))
        if "vocab_size" in self.text:  # mlx-lm's Gemma looks for it outside.
            self.whole["vocab_size"] = self.text["vocab_size"]

    def unread(self) -> list[str]:
        """The settings that mlx-lm's code for the family has no place for."""
        fixed = {"hidden_act": "silu"} | dict(self.family.fixed)
        if self.whole["model_type"] in ("granitemoe", "mixtral", "phimoe", "qwen2_moe"):
            fixed["head_dim"] = self._head_size
        return [key for key, value in fixed.items() if self.text.get(key) not in (None, value)]

    def dumps(self, quantization: Mapping[str, Any], *, is_tied: bool) -> str:
        self.whole["tie_word_embeddings"] = self.text["tie_word_embeddings"] = is_tied
        entries = {"quantization": quantization, "quantization_config": quantization}
        return json.dumps(dict(sorted((self.whole | entries).items())), indent=4) + "\n"

    def _spell_rope(self) -> None:
        scaling = dict(self._object("rope_scaling") or self._object("rope_parameters"))
        for key in ("rope_theta", "partial_rotary_factor"):
            if (value := scaling.pop(key, None)) is not None:
                self.text[key] = value
            elif key in (parameters := self._object("rope_parameters")):
                self._fill([(key, parameters[key])])
        kind = scaling.get("rope_type") or scaling.get("type") or "default"
        scaling = {key: value for key, value in scaling.items() if value is not None}
        if kind in ("default", "mrope"):  # Text has the same position along each of mrope's axes.
            self.text["rope_scaling"] = None
            if scaling:
                self._fill([("rope_parameters", scaling)])
        else:
            self.text["rope_scaling"] = scaling | {"type": kind, "rope_type": kind}

    def _spell_layers(self) -> None:
        """transformers 5 lists by layer what sets those of full attention apart."""
        kinds = self.text.get("layer_types")
        if isinstance(kinds, list) and "linear_attention" in kinds:
            first = [*kinds, "full_attention"].index("full_attention")
            self._fill([("full_attention_interval", first + 1)])
        for own in self._object("per_layer_config").values():
            if isinstance(own, dict):
                self._fill((name, own[key]) for key, name in _GLOBAL.items() if key in own)
        if "per_layer_config" in self.text:
            self._fill([("global_head_dim", self.text.get("head_dim"))])

    def _fill(self, defaults: Iterable[tuple[str, Any]]) -> None:
        for key, value in defaults:
            if self.text.get(key) is None:
                self.text[key] = value

    def _count(self, key: str) -> int:
        if (count := whole(f"config.json's {key}", self.text.get(key))) < 1:
            raise ValueError(f"config.json's {key} is {count}: expected at least 1")
        return count

    def _object(self, key: str) -> dict[str, Any]:
        value = self.text.get(key) or {}
        if not isinstance(value, dict):
            raise ValueError(f"config.json's {key} is {value!r}: expected an object")
        return value
