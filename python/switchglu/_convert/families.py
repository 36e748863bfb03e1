"""What mlx-lm's code for each family calls things, and what it expects of config.json."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

_ATTENTION = tuple(f"self_attn.{name}_proj" for name in "qkvo")
_NORMED = (*_ATTENTION, "self_attn.q_norm", "self_attn.k_norm")
_LATENT = tuple(
    f"self_attn.{name}"
    for name in (
        *("q_proj", "q_a_proj", "q_a_layernorm", "q_b_proj"),
        *("kv_a_proj_with_mqa", "kv_a_layernorm", "kv_b_proj", "o_proj"),
    )
)


def _mlp(prefix: str) -> tuple[str, ...]:
    return tuple(f"{prefix}.{name}_proj" for name in ("gate", "up", "down"))


@dataclass(frozen=True)
class Family:
    """Modules are named from inside a layer."""

    # Those that a layer may have, beside its two norms, its router and its experts.
    modules: tuple[str, ...] = _ATTENTION
    needed: tuple[str, ...] = _ATTENTION  # Those of them that every layer has.
    experts: str = "mlp.switch_mlp"
    router: str = "mlp.gate"
    root: str = ""  # Of all names, in a model that also has a vision tower.

    # Modules with a learned bias: always, and where a setting of config.json is true.
    biased: tuple[str, ...] = ()
    biased_if: Mapping[str, tuple[str, ...]] = field(
        default_factory=lambda: {"attention_bias": _ATTENTION}
    )
    unquantized: tuple[str, ...] = ()  # Matrices that mlx-lm cannot load quantized.
    can_tie: bool = False  # Whether mlx-lm can use the embedding as the head.
    has_selection_bias: bool = False
    has_draft_layers: bool = False  # After the last layer, to predict further tokens.
    # Tensors to which transformers adds 1 when it runs, and mlx-lm when it converts.
    shifted: tuple[str, ...] = ()

    experts_key: str = "num_experts"
    width_key: str = "moe_intermediate_size"
    top_k_key: str = "num_experts_per_tok"
    needs: Mapping[str, Any] = field(default_factory=dict)  # Settings that only mlx-lm requires.
    fixed: Mapping[str, Any] = field(default_factory=dict)  # Whatever config.json says.


_QWEN3_MODULES = (*_NORMED, *_mlp("mlp"))
_QWEN3_FIXED = {"attention_bias": False, "rope_scaling": None, "use_sliding_window": False}
_DEEPSEEK_MODULES = (*_LATENT, *_mlp("mlp"), *_mlp("mlp.shared_experts"))
_LATENT_BIASES = {"attention_bias": ("q_a_proj", "kv_a_proj_with_mqa", "o_proj")}
_SHARED_EXPERT = (*_mlp("mlp.shared_expert"), "mlp.shared_expert_gate")
_DELTA_NET = tuple(
    f"linear_attn.{name}"
    for name in ("A_log", "conv1d", "dt_bias", "in_proj_ba", "in_proj_qkvz", "norm", "out_proj")
)
_GEMMA = Family(
    (
        *(*_QWEN3_MODULES, "layer_scalar", "router.per_expert_scale", "router.scale"),
        *(f"pre_feedforward_layernorm{suffix}" for suffix in ("", "_2")),
        *(f"post_feedforward_layernorm{suffix}" for suffix in ("", "_1", "_2")),
    ),
    needed=("self_attn.q_proj", "self_attn.o_proj", *_mlp("mlp")),
    experts="experts.switch_glu",
    router="router.proj",
    top_k_key="top_k_experts",
    needs={"global_head_dim": 512},
    can_tie=True,
    fixed={"attention_bias": False, "hidden_activation": "gelu_pytorch_tanh"},
)

FAMILIES = {
    "deepseek_v2": Family(
        _DEEPSEEK_MODULES,
        needed=("self_attn.kv_b_proj", "self_attn.o_proj"),
        experts_key="n_routed_experts",
        # mlx-lm has only YaRN here, and a factor of 1 turns that off.
        needs={"rope_scaling": {"type": "yarn", "factor": 1.0}},
        biased_if=_LATENT_BIASES,
        fixed={"norm_topk_prob": False},
    ),
    "deepseek_v3": Family(
        # mlx-lm splits kv_b_proj into these two at load, and would quantize it a second time.
        (*_DEEPSEEK_MODULES, "self_attn.embed_q", "self_attn.unembed_out"),
        needed=("self_attn.kv_a_proj_with_mqa", "self_attn.o_proj"),
        unquantized=("self_attn.kv_b_proj",),
        biased_if=_LATENT_BIASES,
        has_selection_bias=True,
        has_draft_layers=True,
        experts_key="n_routed_experts",
        fixed={"rope_interleave": True},
    ),
    "gemma4": replace(_GEMMA, root="language_model."),
    "gemma4_text": _GEMMA,
    "glm4_moe": Family(
        (*_QWEN3_MODULES, *_mlp("mlp.shared_experts")),
        biased_if={"attention_bias": _ATTENTION[:3]},
        has_selection_bias=True,
        has_draft_layers=True,
        experts_key="n_routed_experts",
        fixed={"rope_scaling": None},
    ),
    "gpt_oss": Family(
        (*_ATTENTION, "self_attn.sinks"),
        experts="mlp.experts",
        router="mlp.router",
        biased=("mlp.router", *_mlp("mlp.experts")),
        experts_key="num_local_experts",
        width_key="intermediate_size",
        fixed={"attention_bias": True, "swiglu_alpha": 1.702, "swiglu_limit": 7},
    ),
    "granitemoe": Family(
        experts="block_sparse_moe.switch_mlp",
        router="block_sparse_moe.router.layer",
        can_tie=True,
        experts_key="num_local_experts",
        width_key="intermediate_size",
    ),
    "mixtral": Family(
        experts="block_sparse_moe.switch_mlp",
        router="block_sparse_moe.gate",
        can_tie=True,
        experts_key="num_local_experts",
        width_key="intermediate_size",
        biased_if={},
        fixed={"rope_scaling": None, "sliding_window": None},
    ),
    "olmoe": Family(
        _NORMED,
        needed=_NORMED,
        can_tie=True,
        width_key="intermediate_size",
        fixed={"clip_qkv": None},
    ),
    "phimoe": Family(
        experts="block_sparse_moe.switch_mlp",
        router="block_sparse_moe.gate",
        experts_key="num_local_experts",
        width_key="intermediate_size",
        biased=("input_layernorm", "post_attention_layernorm", "model.norm"),
        biased_if={"attention_bias": _ATTENTION, "lm_head_bias": ("lm_head",)},
        fixed={"attention_bias": True, "lm_head_bias": True, "sliding_window": None},
    ),
    "qwen2_moe": Family(
        (*_ATTENTION, *_mlp("mlp"), *_SHARED_EXPERT),
        biased_if={"qkv_bias": _ATTENTION[:3]},
        fixed={"decoder_sparse_step": 1, "mlp_only_layers": [], "norm_topk_prob": False}
        | {"qkv_bias": True, "rope_scaling": None, "use_sliding_window": False},
    ),
    "qwen3_moe": Family(
        _QWEN3_MODULES,
        needed=_NORMED,
        can_tie=True,
        fixed=_QWEN3_FIXED,
    ),
    "qwen3_next": Family(
        (*_QWEN3_MODULES, *_SHARED_EXPERT, *_DELTA_NET),
        needed=(),
        can_tie=True,
        shifted=("_layernorm.weight", ".q_norm.weight", ".k_norm.weight", "model.norm.weight"),
        needs={"full_attention_interval": 4},
    ),
    "qwen3_vl_moe": Family(
        _QWEN3_MODULES,
        needed=_NORMED,
        root="language_model.",
        needs={"norm_topk_prob": True},
        fixed=_QWEN3_FIXED,
    ),
}


def family_of(config: Mapping[str, Any]) -> Family:
    name = config.get("model_type")
    if not isinstance(name, str) or name not in FAMILIES:
        raise ValueError(
            f"config.json has the model_type {name!r}: expected one of {', '.join(FAMILIES)}, "
            "whose names in mlx-lm are known"
        )
    return FAMILIES[name]
