"""A GGUF file as the checkpoint that llama.cpp's converter made it of.

The library renames its tensors, and runs them in the file's own order of rows. This restores the
order that transformers and mlx-lm have, and writes the files that would have lain beside them.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _core
from .config import family_of

_SAMPLING = ("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_SHARD_ROWS = 1 << 20
_LAYER = re.compile(r"(model\.layers\.\d+\.)(.+)")
_QKVZ, _BA = "linear_attn.in_proj_qkvz.weight", "linear_attn.in_proj_ba.weight"
_JOINED = {
    _QKVZ: ("linear_attn.in_proj_qkv.weight", "linear_attn.in_proj_z.weight"),
    _BA: ("linear_attn.in_proj_b.weight", "linear_attn.in_proj_a.weight"),
    "self_attn.indexer.index_qk_proj.weight": (
        "self_attn.indexer.q_proj.weight",
        "self_attn.indexer.k_proj.weight",
    ),
}
_ROTATED = re.compile(r"self_attn\.[qk]_proj\.(weight|bias)")
_BY_VALUE_HEAD = re.compile(r"linear_attn\.(in_proj_[zab]\.weight|A_log|dt_bias)")
_ENDING_IN_VALUES = ("linear_attn.in_proj_qkv.weight", "linear_attn.conv1d.weight")

Values = NDArray[Any]
Tensors = dict[str, tuple[str, tuple[int, ...]]]


class GgufCheckpoint(_core.Checkpoint):
    def __init__(self, path: Path) -> None:
        super().__init__(os.fsencode(path))
        self._path = path
        self.config: dict[str, Any] = json.loads(_core.gguf_config(os.fsencode(path)))
        self._family = family_of(self.config)
        self._sampling = {key: self.config.pop(key) for key in _SAMPLING if key in self.config}
        self._stored: Tensors = super().tensors()
        self._parts: dict[str, list[str]] = {}
        keeps_apart = "linear_attn.in_proj_qkvz" not in self._family.tensors.modules
        for whole, parts in _JOINED.items():
            if keeps_apart and whole in (_QKVZ, _BA):
                continue
            for layer in (name.removesuffix(parts[0]) for name in self._stored):
                if all(layer + part in self._stored for part in parts):
                    self._parts[layer + whole] = [layer + part for part in parts]
        self._complete_config()

    def tensors(self) -> Tensors:
        """The file widens small tensors to float32, so the model's type is the usual one."""
        tensors = {
            name: (dtype if dtype == "int64" else "bfloat16", shape)
            for name, (dtype, shape) in self._stored.items()
        }
        for name, parts in self._parts.items():
            shapes = [tensors.pop(part)[1] for part in parts]
            tensors[name] = ("bfloat16", (sum(shape[0] for shape in shapes), *shapes[0][1:]))
        return tensors

    def layers(self) -> list[str]:
        numbers = (prefix.removeprefix("blk.") for prefix in super().layers())
        return [f"model.layers.{number}.{self._family.tensors.experts}" for number in numbers]

    def has_shifted_norms(self) -> bool:
        return self._family.mlx is not None and bool(self._family.mlx.shifted)

    def read(self, name: str) -> Values:
        read: Callable[[str], Values] = super().read
        parts = [read(part) for part in self._parts.get(name, [name])]
        own = _LAYER.sub(r"\2", name)
        traits = self._family.gguf
        assert traits is not None
        if own in (_QKVZ, _BA):
            return self._by_key_head(parts, splits_first=own == _QKVZ)
        values = np.concatenate(parts) if len(parts) > 1 else parts[0]
        if traits.interleaves_rope and _ROTATED.fullmatch(own):
            pairs = values.reshape(-1, self.config["head_dim"] // 2, 2, *values.shape[1:])
            return pairs.swapaxes(1, 2).reshape(values.shape)
        if traits.tiles_value_heads and own == "linear_attn.out_proj.weight":
            return np.ascontiguousarray(self._untiled(values.T).T)
        if traits.tiles_value_heads and _BY_VALUE_HEAD.fullmatch(own):
            return self._untiled(values)
        if traits.tiles_value_heads and own in _ENDING_IN_VALUES:
            values[2 * self._key_size :] = self._untiled(values[2 * self._key_size :])
        return values

    def sidecars(self) -> dict[str, str]:
        """The text of each file."""
        # The commands start without this module's libraries.
        from ..text.gguf import has_tokenizer, read_tokenizer

        files = {"generation_config.json": json.dumps(self._sampling, indent=2)}
        if has_tokenizer(self._path):
            tokenizer, settings = read_tokenizer(self._path)
            settings["tokenizer_class"] = "PreTrainedTokenizerFast"
            files["tokenizer.json"] = tokenizer.to_str()
            files["tokenizer_config.json"] = json.dumps(settings, indent=2)
        return files

    @property
    def _key_size(self) -> int:
        return int(self.config["linear_num_key_heads"] * self.config["linear_key_head_dim"])

    def _untiled(self, rows: Values) -> Values:
        """Puts the value heads of each key head side by side."""
        keys, values = (self.config[f"linear_num_{kind}_heads"] for kind in ("key", "value"))
        return rows.reshape(values // keys, keys, -1).swapaxes(0, 1).reshape(rows.shape)

    def _by_key_head(self, parts: list[Values], splits_first: bool) -> Values:
        """Gives each key head's rows of all the parts in turn. The first may be q, k and v."""
        if splits_first:
            parts = [*np.split(parts[0], [self._key_size, 2 * self._key_size]), *parts[1:]]
        heads, columns = self.config["linear_num_key_heads"], parts[0].shape[1]
        joined = np.concatenate([part.reshape(heads, -1, columns) for part in parts], axis=1)
        return joined.reshape(-1, columns)

    def _complete_config(self) -> None:
        """Adds what the library takes from the tensors, and mlx-lm from config.json."""
        config, tensor_map = self.config, self._family.tensors
        defaults = json.loads(self._family.defaults)
        del config["is_gguf"]
        ends = list(dict.fromkeys(config.pop("eos_token_id")))
        config["eos_token_id"] = self._sampling["eos_token_id"] = ends or None
        if "layer_types" in config:  # The converter may write a default beside the true list.
            config.pop("full_attention_interval", None)
        if "rotary_dim" in config:
            config["partial_rotary_factor"] = config.pop("rotary_dim") / config["head_dim"]
        if "per_layer_config" in config:
            for layer, kind in enumerate(config["layer_types"]):
                if kind == "sliding_attention":
                    config |= config["per_layer_config"].pop(str(layer))

        layers = [f"model.layers.{n}." for n in range(config["num_hidden_layers"])]
        routers = (f"{layer}{tensor_map.router}.weight" for layer in layers)
        dense = [n for n, router in enumerate(routers) if router not in self._stored]
        widths = {
            "intermediate_size": "mlp.down_proj.weight",
            "shared_expert_intermediate_size": "mlp.shared_expert.down_proj.weight",
        }
        for key, part in widths.items():
            if name := next((n + part for n in layers if n + part in self._stored), None):
                config[key] = self._stored[name][1][1]
        for prefix in self.layers()[:1]:
            width = self.spec(prefix).describe()["intermediate_size"]
            config[tensor_map.intermediate_size_key] = width
        for key, modules in tensor_map.biased_if.items():
            biases = tuple(f"{module}.bias" for module in modules)
            config[key] = any(name.endswith(biases) for name in self._stored)
        shown = {
            "mlp_only_layers": dense,
            "first_k_dense_replace": len(dense),
            "enable_moe_block": True,
            "hidden_size_per_layer_input": 0,
        }
        config |= {key: value for key, value in shown.items() if key in defaults}
        if rows := config.get("make_ngram_vocab_size_divisible_by"):  # It is the table's rows.
            config["split_ngram_parts"] = -(-rows // _SHARD_ROWS)
