"""config.json as mlx-lm reads it: with the keys of transformers 4, and none left to a default."""

from __future__ import annotations

import copy
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from .. import _core
from .._arguments import to_int

_DROPPED = ("_name_or_path", "compression_config", "quantization", "quantization_config")
_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts")
_NEVER_NULL = ("decoder_sparse_step", "mlp_only_layers", "rms_norm_eps", "rope_theta")
_GLOBAL = {"head_dim": "global_head_dim", "num_key_value_heads": "num_global_key_value_heads"}
_COUNT = re.compile(
    r"(n|num)_.*|.*_(dim|embeddings|group|id|rank|replace|size|step|window|freq|layers)"
)
_SHARED = ("bos_token_id", "eos_token_id", "pad_token_id")

FAMILIES = {family.name: family for family in _core.families() if family.mlx}
# mlx-lm takes a text model that was saved on its own under the type of the whole model.
_TYPES = {f"{name}_text": family for name, family in FAMILIES.items() if family.tensors.root}
_TYPES |= FAMILIES


def family_of(config: Mapping[str, Any]) -> _core.Family:
    name = config.get("model_type")
    if not isinstance(name, str) or name not in _TYPES:
        raise ValueError(
            f"config.json has the model_type {name!r}: expected one of {', '.join(FAMILIES)}, "
            "whose names in mlx-lm are known"
        )
    return _TYPES[name]


class Config:
    """`text` is the part of `whole` that describes the decoder."""

    def __init__(self, source: Mapping[str, Any]) -> None:
        family = family_of(source)
        assert family.mlx is not None
        self.tensors, self.mlx = family.tensors, family.mlx
        self.whole = copy.deepcopy(dict(source))
        self.text: dict[str, Any] = self.whole
        if self.tensors.root:
            if "text_config" not in self.whole:
                shared = {key: self.whole[key] for key in _SHARED if key in self.whole}
                self.whole = shared | {"model_type": family.name, "text_config": self.whole}
                self.text = self.whole
            for key in ("audio_config", "vision_config"):
                self.whole.pop(key, None)
            self.text = self._object("text_config")
        for key in _DROPPED:
            self.whole.pop(key, None)
            self.text.pop(key, None)
        for key, value in self.text.items():
            if _COUNT.fullmatch(key) and isinstance(value, float) and value.is_integer():
                self.text[key] = int(value)

        self.defaults = json.loads(family.defaults)
        self._spell_rope()
        self._fill_defaults()
        self.layers = self.count("num_hidden_layers")
        if self.layers > _core.MAX_LAYERS:
            raise ValueError(
                f"config.json has {self.layers} layers: expected at most {_core.MAX_LAYERS}"
            )
        if not isinstance(dense := self.text.get("mlp_only_layers") or [], list):
            raise ValueError(f"config.json's mlp_only_layers is {dense!r}: expected a list")
        self._spell_layers()
        heads = self.count("num_attention_heads")
        self._head_dim = self.count("hidden_size") // heads
        derived = {"head_dim": self._head_dim, "num_key_value_heads": heads}
        needs = json.loads(self.mlx.needs)
        self._fill((derived | needs).items())
        self._derive_rope(needs)
        if self.mlx.shift_varies:
            self.text["preshifted_norm_weights"] = False
        self.is_tied = any(part.get("tie_word_embeddings") for part in (self.whole, self.text))
        self.whole["vocab_size"] = self.text["vocab_size"]  # mlx-lm's Gemma looks for it outside.

    def count(self, key: str, least: int = 1) -> int:
        if (count := to_int(f"config.json's {key}", self.text.get(key))) < least:
            raise ValueError(f"config.json's {key} is {count}: expected at least {least}")
        return count

    @property
    def draft_layers(self) -> int:
        """How many layers after the last may predict further tokens."""
        if not self.tensors.has_draft_layers:
            return 0
        keys = ("num_nextn_predict_layers", "num_mtp_layers")
        return next((self.count(key, 0) for key in keys if self.text.get(key) is not None), 1)

    def has_bias(self, module: str) -> bool:
        """Whether the model gives `module`, as mlx-lm names it, a learned bias."""
        optional = (names for key, names in self.tensors.biased_if.items() if self.text.get(key))
        return any(module.endswith(tuple(names)) for names in (self.tensors.biased, *optional))

    def is_global_attention(self, layer: int) -> bool:
        """Whether `layer` is one of Gemma's with full attention, whose heads have other sizes."""
        is_gemma = "attention_k_eq_v" in self.defaults
        return is_gemma and self.text["layer_types"][layer : layer + 1] == ["full_attention"]

    def decoder_tensors(self) -> dict[str, tuple[int, ...]]:
        """Returns the shapes of the layers' tensors outside the feed-forwards, and then of those
        that lead to the head. It is empty if the family's `required` lists what every layer has.
        """
        if self.tensors.required:
            return {}
        config = json.dumps(self.whole).encode()
        return {name: (*shape,) for name, shape in _core.decoder_tensors(config)}

    def unread(self) -> list[str]:
        """Returns the settings that mlx-lm's code for the family has no place for."""
        fixed = {"hidden_act": "silu"} | json.loads(self.mlx.fixed)
        if not self.mlx.reads_head_dim:
            fixed["head_dim"] = self._head_dim
        return [key for key, value in fixed.items() if self.text.get(key) not in (None, value)]

    def dumps(self, quantization: Mapping[str, Any], *, is_tied: bool) -> str:
        self.whole["tie_word_embeddings"] = self.text["tie_word_embeddings"] = is_tied
        entries = {"quantization": quantization, "quantization_config": quantization}
        return json.dumps(dict(sorted((self.whole | entries).items())), indent=4) + "\n"

    def _fill_defaults(self) -> None:
        """A null usually means something other than the default, and then stays."""
        if experts := next(filter(None, map(self.text.get, _EXPERTS)), None):
            self._fill([(self.tensors.experts_key, experts)])
        for key, value in self.defaults.items():
            if key not in self.text or (key in _NEVER_NULL and self.text[key] is None):
                self.text[key] = value

    def _spell_rope(self) -> None:
        usual = self.defaults.pop("rope_parameters", None)
        if usual and not self._object("rope_scaling"):
            self._fill([("rope_parameters", usual)])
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

    def _derive_rope(self, needs: Mapping[str, Any]) -> None:
        """Some of mlx-lm's families read only one of these two spellings."""
        share = self.text.get("partial_rotary_factor")
        if "rope_parameters" in needs:
            given = self._object("rope_scaling") or self._object("rope_parameters")
            stated = {"rope_theta": self.text["rope_theta"], "partial_rotary_factor": share}
            self.text["rope_parameters"] = {"rope_type": "default"} | given | stated
        if "rotary_dim" in needs:
            if share is not None and not isinstance(share, int | float):
                raise ValueError(
                    f"config.json's partial_rotary_factor is {share!r}: expected a number"
                )
            if share is not None or self.text["rotary_dim"] is None:
                self.text["rotary_dim"] = int(self.count("head_dim") * (share or 1))

    def _spell_layers(self) -> None:
        """transformers 5 lists by layer what sets those of full attention apart."""
        kinds = self.text.get("layer_types")
        if "attention_k_eq_v" in self.defaults:  # Gemma's last layer always has full attention.
            usual = (["sliding_attention"] * 5 + ["full_attention"]) * (self.layers // 6 + 1)
            given = kinds if isinstance(kinds, list) else usual
            self.text["layer_types"] = [*given[: self.layers - 1], "full_attention"]
        if isinstance(kinds, list) and "linear_attention" in kinds:
            first = next(n for n, kind in enumerate([*kinds, None]) if kind != "linear_attention")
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

    def _object(self, key: str) -> dict[str, Any]:
        value = self.text.get(key) or {}
        if not isinstance(value, dict):
            raise ValueError(f"config.json's {key} is {value!r}: expected an object")
        return value
