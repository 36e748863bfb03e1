"""What each of the source's tensors becomes, worked out from the headers alone."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from .. import _core
from .._quantization import Format, QuantizationPolicy, Role
from .config import Config
from .consistency import check_consistent
from .ngrams import CONSTANTS, TableShard, table_shards
from .shards import Entry

Floats: TypeAlias = NDArray[np.float32]

_MODES = ("affine", "mxfp4", "mxfp8", "nvfp4")
_FLOATS = ("float32", "float16", "bfloat16")
_NORMS = ("input_layernorm", "post_attention_layernorm")
_SHARED_KEYS = ("shared_expert_intermediate_size", "n_shared_experts")
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_FINAL_NORM = "model.norm.weight"
# Their values differ in digits that 16 bits would lose.
_PRECISE = (".e_score_correction_bias", ".A_log")

_LAYER = re.compile(r"model\.layers\.(\d+)\.(.+)")
_SUFFIX = re.compile(r"\.(weight|bias|e_score_correction_bias)$")
_EXPERTS = re.compile(r"(mlp|block_sparse_moe)(\.experts|\.switch_mlp)?|experts(\.switch_glu)?")
_ROUTER = re.compile(r"^(mlp|block_sparse_moe)\.(gate|router\.layer|router)\.")
_SELECTION_BIAS = re.compile(r"(mlp|block_sparse_moe)(\.gate)?\.e_score_correction_bias")
# Towers for images and sound, a draft model, and a table that follows from config.json.
_UNUSED = re.compile(r"(^|\.)(visual|(vision|audio)_tower|embed_(vision|audio)|mtp|rotary_emb)\.")


def resolve_format(group_size: int | None, bits: int | None, mode: str) -> Format:
    if mode not in _MODES:
        raise ValueError(f"mode is {mode!r}: expected one that MLX reads, of {', '.join(_MODES)}")
    return Format.resolve(group_size, bits, mode)


@dataclass(frozen=True)
class Target:
    name: str
    source: str  # A tensor's name, or a key of what `read_expert` gives.
    shape: tuple[int, ...]
    dtype: str  # Of the values, or of an affine format's scales.
    role: Role | None = None  # Of a quantized tensor.
    format: Format | None = None
    offset: int = 0  # What is added to the source's values.

    @property
    def module(self) -> str:
        return self.name.removesuffix(".weight")

    def entries(self) -> dict[str, Entry]:
        """In the order of `quantize`'s results."""
        if self.format is None:
            return {self.name: Entry(self.dtype, self.shape)}
        *rows, columns = self.shape
        codes = Entry("uint32", (*rows, columns * self.format.bits // 32))
        groups = Entry(self.dtype, (*rows, columns // self.format.group_size))
        if self.format.mode != "affine":
            return {self.name: codes, f"{self.module}.scales": groups._replace(dtype="uint8")}
        return {self.name: codes, f"{self.module}.scales": groups, f"{self.module}.biases": groups}


class Targets:
    """`plain` has the tensors outside the experts, `experts` those of each source prefix, and
    `tables` the shards of any n-gram tables.
    """

    def __init__(self, checkpoint: _core.Checkpoint, config: Config, form: Format) -> None:
        self._config, self._tensor_map = config, config.tensors
        self._policy = QuantizationPolicy(form, config.whole["model_type"])
        self.left_out: list[str] = []
        self._listed = config.decoder_tensors()
        hashes = [
            n.replace("key_proj.weight", "ple_embedding") for n in self._listed if ".ple.key_" in n
        ]
        constants = [f"{module}.{constant}" for module in hashes for constant in CONSTANTS]
        self._needed = dict.fromkeys([*self._listed, *constants] or [_FINAL_NORM])
        tensors = checkpoint.tensors()
        sources = self._renamed(name for name in tensors if not self._is_idle(name, checkpoint))
        layers = self._renamed(checkpoint.layers(), are_experts=True)
        self._norm_offset = (not config.mlx.shift_varies) - checkpoint.has_shifted_norms()
        if config.is_tied and _HEAD in sources and _EMBEDDING not in sources:
            sources[_EMBEDDING] = sources.pop(_HEAD)  # As safetensors' `save_model` leaves them.
        self._check_whole(sources.keys() | layers.keys())

        # As in transformers, a head that has weights of its own is not tied.
        self._shares_embedding = _HEAD not in sources
        self.is_tied = self._shares_embedding and config.mlx.can_tie
        if not self.is_tied:
            sources.setdefault(_HEAD, sources[_EMBEDDING])
        final_norm = next(name for name in self._needed if not _LAYER.fullmatch(name))
        self.dtype = tensors[sources[final_norm]][0]
        for source in sources.values():
            expected = ("int64",) if source.endswith(CONSTANTS) else _FLOATS
            if (dtype := tensors[source][0]) not in expected:
                raise ValueError(f"{source} is {dtype}: expected {', '.join(expected)}")

        self.plain = [
            self._plain(name, source, tuple(tensors[source][1])) for name, source in sources.items()
        ]
        self.experts = {
            prefix: self._stacks(name, checkpoint.spec(prefix)) for name, prefix in layers.items()
        }
        self.tables: dict[Target, TableShard] = {}
        for module in hashes:
            source = sources[f"{module}.{CONSTANTS[0]}"].rpartition(".")[0]
            for number, shard in enumerate(table_shards(checkpoint, config, source)):
                self.tables[self._shard(module, number, source, shard)] = shard
        check_consistent(config, {target.name: target.shape for target in self.all()})

    def all(self) -> list[Target]:
        experts = (target for stacks in self.experts.values() for target in stacks)
        return [*self.plain, *experts, *self.tables]

    def _is_idle(self, source: str, checkpoint: _core.Checkpoint) -> bool:
        """AutoGPTQ gives a bias of zeros to each module that had none, and mlx-lm refuses those."""
        if not source.endswith(".bias") or not (name := self._rename(source, are_experts=False)):
            return False
        is_needed = self._config.has_bias(name.removesuffix(".bias"))
        return not is_needed and not checkpoint.read(source).any()

    def _renamed(self, sources: Iterable[str], are_experts: bool = False) -> dict[str, str]:
        """From mlx-lm's names, without any root, to the source's."""
        names: dict[str, str] = {}
        for source in sources:
            if (name := self._rename(source, are_experts)) is None:
                self.left_out.append(source)
            elif names.setdefault(name, source) != source:
                raise ValueError(f"{names[name]} and {source} are both {name}")
        return names

    def _rename(self, source: str, are_experts: bool) -> str | None:
        tensor_map = self._tensor_map
        if _UNUSED.search(source):
            return None
        name = re.sub(r"^model\.language_model\.", "model.", source.removeprefix(tensor_map.root))
        if name in (_EMBEDDING, "model.norm.bias", _HEAD, "lm_head.bias") or name in self._needed:
            return name
        if match := _LAYER.fullmatch(name):
            layer, part = f"model.layers.{match[1]}", match[2]
            if int(match[1]) >= self._config.layers:
                if int(match[1]) < self._config.layers + self._config.draft_layers:
                    return None
            elif are_experts:
                if _EXPERTS.fullmatch(part):
                    return f"{layer}.{tensor_map.experts}"
            elif tensor_map.has_selection_bias and _SELECTION_BIAS.fullmatch(part):
                return f"{layer}.{tensor_map.selection_bias}"
            elif _ROUTER.match(part):
                return f"{layer}.{_ROUTER.sub(f'{tensor_map.router}.', part)}"
            elif self._listed and not part.startswith("mlp."):
                if re.sub(r"\.bias$", ".weight", name) in self._listed:
                    return name
            elif _SUFFIX.sub("", part) in (*_NORMS, tensor_map.router, *tensor_map.modules):
                return name
        model = f"{self._config.whole['model_type']} model of {self._config.layers} layers"
        raise ValueError(f"{source} has no place in a {model}")

    def _check_whole(self, names: set[str]) -> None:
        tensor_map = self._tensor_map
        needed = [_EMBEDDING, *self._needed] + ([] if self._config.is_tied else [_HEAD])
        for layer in (f"model.layers.{index}" for index in range(self._config.layers)):
            parts = [] if self._listed else [*_NORMS, *tensor_map.required]
            if f"{layer}.{tensor_map.experts}" in names:
                parts.append(tensor_map.router)
                if any(self._config.text.get(key) for key in _SHARED_KEYS):
                    parts += [name for name in tensor_map.modules if name.startswith("mlp.shared_")]
            else:
                parts += [f"mlp.{name}_proj" for name in ("gate", "up", "down")]
            needed += [f"{layer}.{part}.weight" for part in parts]
            if tensor_map.has_selection_bias and tensor_map.router in parts:
                needed.append(f"{layer}.{tensor_map.selection_bias}")
            if missing := next((name for name in needed if name not in names), None):
                raise ValueError(f"the checkpoint has no {missing}")
            needed.clear()

    def _plain(self, name: str, source: str, shape: tuple[int, ...]) -> Target:
        tensor_map = self._tensor_map
        dtype = "float32" if name.endswith(_PRECISE) else self.dtype
        target = Target(tensor_map.root + name, source, shape, dtype)
        if name.endswith(CONSTANTS):
            return replace(target, dtype="int64")
        if name.endswith(tuple(self._config.mlx.shifted)):
            return replace(target, offset=self._norm_offset)
        if name.endswith(".conv1d.weight") and shape[1:2] == (1,):
            # MLX has the channels last, which leaves the values in the same order.
            return replace(target, shape=(shape[0], *shape[:0:-1]))
        module = _LAYER.sub(r"\2", name).removesuffix(".weight")
        if len(shape) != 2 or module in self._config.mlx.unquantized:
            return target
        role = self._role_of(module)
        return replace(target, role=role, format=self._policy.format_for(role, source, shape[1]))

    def _shard(self, module: str, number: int, source: str, shard: TableShard) -> Target:
        name = f"{self._tensor_map.root}{module}.ngram_embedding.shards.{number}.weight"
        shape = (len(shard.rows), shard.table.columns)
        form = self._policy.format_for("ngram_table", source, shape[1])
        return Target(name, source, shape, self.dtype, "ngram_table", form)

    def _role_of(self, module: str) -> Role:
        if module in ("model.embed_tokens", "lm_head"):
            if self._shares_embedding:
                return "tied_embedding"
            return "head" if module == "lm_head" else "embedding"
        if module in (self._tensor_map.router, "mlp.shared_expert_gate"):
            return "router"
        if "hyper_connection" in module:
            return "residual_gate"
        return "mlp" if module.startswith("mlp.") else "attention"

    def _stacks(self, prefix: str, spec: _core.ExpertsSpec) -> list[Target]:
        metadata = spec.describe()
        if "gate" not in metadata:
            raise ValueError(f"{prefix} has no gate, which mlx-lm needs in this family")
        hidden_size, intermediate_size = metadata["hidden_size"], metadata["intermediate_size"]
        stacks = []
        for name in ("gate", "up", "down"):
            rows, columns = (
                (hidden_size, intermediate_size)
                if name == "down"
                else (intermediate_size, hidden_size)
            )
            form = self._policy.format_for("experts", prefix, columns)
            module, shape = f"{self._tensor_map.root}{prefix}.{name}_proj", (spec.num_experts, rows)
            weight = Target(
                f"{module}.weight", f"{name}_proj.weight", (*shape, columns), self.dtype
            )
            stacks.append(replace(weight, role="experts", format=form))
            if metadata[name]["bias"] and self._config.has_bias(module):
                stacks.append(Target(f"{module}.bias", f"{name}_proj.bias", shape, self.dtype))
        return stacks
