"""Refuses a config.json that contradicts the tensors, since mlx-lm builds its model from it."""

from __future__ import annotations

import math
from collections.abc import Mapping

from .config import Config

Shapes = Mapping[str, tuple[int, ...]]

# A tensor, one of its axes, and that axis's size as a sum of products of settings.
_SIZES = [
    ("embed_tokens", 0, "vocab_size"),
    ("embed_tokens", 1, "hidden_size"),
    ("lm_head", 0, "vocab_size"),
    ("mlp.down_proj", 1, "intermediate_size"),
    ("shared_expert.down_proj", 1, "shared_expert_intermediate_size"),
    ("shared_experts.down_proj", 1, "n_shared_experts * moe_intermediate_size"),
    ("q_a_proj", 0, "q_lora_rank"),
    ("kv_a_proj_with_mqa", 0, "kv_lora_rank + qk_rope_head_dim"),
    ("kv_a_layernorm", 0, "kv_lora_rank"),
]
_MLA_QUERIES = "num_attention_heads * qk_nope_head_dim + num_attention_heads * qk_rope_head_dim"
_MLA_SIZES = [
    ("q_proj", 0, _MLA_QUERIES),
    ("q_b_proj", 0, _MLA_QUERIES),
    ("o_proj", 1, "num_attention_heads * v_head_dim"),
]
_GQA_SIZES = [
    ("k_proj", 0, "num_key_value_heads * head_dim"),
    ("o_proj", 1, "num_attention_heads * head_dim"),
]


def check_consistent(config: Config, shapes: Shapes) -> None:
    """`shapes` has every tensor of the result, unquantized and under mlx-lm's name."""
    for index in range(config.layers):
        layer = f"{config.tensors.root}model.layers.{index}"
        for module, (is_expected, keys) in _optional_modules(config, index).items():
            if (f"{layer}.{module}.weight" in shapes) != is_expected:
                verb = "lacks" if is_expected else "has"
                raise ValueError(
                    f"the checkpoint {verb} {layer}.{module}, against config.json's {keys}"
                )
    for name in shapes:
        module, _, suffix = name.rpartition(".")
        if suffix == "weight" and config.has_bias(module) and f"{module}.bias" not in shapes:
            raise ValueError(f"the checkpoint has no {module}.bias, which its model needs")
        if suffix == "bias" and not config.has_bias(module):
            raise ValueError(f"{name} has no place in the model that config.json describes")
    _check_sizes(config, shapes)
    for name, shape in config.decoder_tensors().items():
        if (stored := shapes[config.tensors.root + name]) != shape:
            raise ValueError(
                f"{name} has shape {list(stored)}, but config.json, with its family's defaults, "
                f"gives {list(shape)}"
            )
    if any(f".{config.tensors.experts}." in name for name in shapes):
        key, experts = config.tensors.top_k_key, config.count(config.tensors.experts_key)
        if (top_k := config.count(key)) > experts:
            raise ValueError(f"config.json's {key} is {top_k}: expected at most {experts} experts")


def _check_sizes(config: Config, shapes: Shapes) -> None:
    tensor_map = config.tensors
    experts = f"{tensor_map.experts}.down_proj"
    sizes = [
        *_SIZES,
        (experts, 0, tensor_map.experts_key),
        (experts, 2, tensor_map.intermediate_size_key),
    ]
    sizes += _MLA_SIZES if "self_attn.kv_b_proj" in tensor_map.modules else _GQA_SIZES
    if config.is_global_attention(last := config.layers - 1):
        sizes.append((f"{last}.self_attn.o_proj", 1, "num_attention_heads * global_head_dim"))
    for module, axis, formula in sizes:
        # The first layer stands for the others. Gemma's later layers have sizes of their own.
        ends = (f".{module}", f".{module}.weight")
        name = min((name for name in shapes if f".{name}".endswith(ends)), default=None)
        if name is None or (module in ("k_proj", "o_proj") and config.is_global_attention(0)):
            continue
        expected = sum(
            math.prod(int(key) if key.isdigit() else config.count(key) for key in term.split(" * "))
            for term in formula.split(" + ")
        )
        if shapes[name][axis : axis + 1] != (expected,):
            raise ValueError(
                f"{name} has shape {list(shapes[name])}, but config.json, with its family's "
                f"defaults, gives {formula} = {expected}"
            )


def _optional_modules(config: Config, index: int) -> dict[str, tuple[bool, str]]:
    """Whether the layer `index` has each module that settings decide on, and those settings."""
    tensor_map, text = config.tensors, config.text
    experts = f"{tensor_map.experts}.down_proj"
    modules = {}
    if "first_k_dense_replace" in config.defaults:
        is_sparse = index >= config.count("first_k_dense_replace", least=0)
        modules[experts] = is_sparse, "first_k_dense_replace"
    if "decoder_sparse_step" in config.defaults:
        is_sparse = (index + 1) % config.count("decoder_sparse_step") == 0
        is_sparse &= index not in (text["mlp_only_layers"] or [])
        modules[experts] = is_sparse, "decoder_sparse_step and mlp_only_layers"
    if "enable_moe_block" in config.defaults:
        modules[experts] = bool(text["enable_moe_block"]), "enable_moe_block"
        has_inputs = bool(text["hidden_size_per_layer_input"])
        modules["per_layer_projection"] = has_inputs, "hidden_size_per_layer_input"
        if config.is_global_attention(index) and not text["num_kv_shared_layers"]:
            modules["self_attn.v_proj"] = not text["attention_k_eq_v"], "attention_k_eq_v"
    if "q_lora_rank" in config.defaults:
        modules["self_attn.q_a_proj"] = text["q_lora_rank"] is not None, "q_lora_rank"
    if "use_qk_norm" in config.defaults:
        modules["self_attn.q_norm"] = bool(text["use_qk_norm"]), "use_qk_norm"
    if "full_attention_interval" in config.mlx.needs:  # mlx-lm does not read `layer_types`.
        is_full = (index + 1) % config.count("full_attention_interval") == 0
        modules["self_attn.o_proj"] = is_full, "full_attention_interval"
    return modules
