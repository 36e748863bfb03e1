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

    # The only modules with learned biases. None leaves that, and the experts', to the checkpoint.
    biased: tuple[str, ...] | None = None
    unquantized: tuple[str, ...] = ()  # Matrices that mlx-lm cannot load quantized.
    can_tie: bool = False  # Whether mlx-lm can use the embedding as the head.
    has_draft_layers: bool = False  # After the last layer, to predict further tokens.
    # Tensors to which transformers adds 1 when it runs, and mlx-lm when it converts.
    shifted: tuple[str, ...] = ()

    experts_key: str = "num_experts"
    defaults: Mapping[str, Any] = field(default_factory=dict)  # Those of transformers.
    fixed: Mapping[str, Any] = field(default_factory=dict)  # Whatever config.json says.


_QWEN3_MODULES = (*_NORMED, *_mlp("mlp"))
_QWEN3_DEFAULTS = {"decoder_sparse_step": 1, "mlp_only_layers": [], "norm_topk_prob": False}
_QWEN3_FIXED = {"attention_bias": False, "rope_scaling": None, "use_sliding_window": False}
_DEEPSEEK_MODULES = (*_LATENT, *_mlp("mlp"), *_mlp("mlp.shared_experts"))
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
    can_tie=True,
    defaults={"head_dim": 256, "sliding_window_pattern": 6, "tie_word_embeddings": True}
    | {"final_logit_softcapping": None, "num_kv_shared_layers": 0, "use_double_wide_mlp": False},
    fixed={"attention_bias": False, "hidden_activation": "gelu_pytorch_tanh"},
)

FAMILIES = {
    "deepseek_v2": Family(
        _DEEPSEEK_MODULES,
        needed=("self_attn.kv_b_proj", "self_attn.o_proj"),
        experts_key="n_routed_experts",
        # mlx-lm has only YaRN here, and a factor of 1 turns that off.
        defaults={"rope_scaling": {"type": "yarn", "factor": 1.0}},
        fixed={"norm_topk_prob": False},
    ),
    "deepseek_v3": Family(
        # mlx-lm splits kv_b_proj into these two at load, and would quantize it a second time.
        (*_DEEPSEEK_MODULES, "self_attn.embed_q", "self_attn.unembed_out"),
        needed=("self_attn.kv_a_proj_with_mqa", "self_attn.o_proj"),
        unquantized=("self_attn.kv_b_proj",),
        has_draft_layers=True,
        experts_key="n_routed_experts",
        fixed={"rope_interleave": True},
    ),
    "gemma4": replace(_GEMMA, root="language_model."),
    "gemma4_text": _GEMMA,
    "glm4_moe": Family(
        (*_QWEN3_MODULES, *_mlp("mlp.shared_experts")),
        has_draft_layers=True,
        experts_key="n_routed_experts",
        defaults={"attention_bias": False, "partial_rotary_factor": 0.5, "use_qk_norm": False},
        fixed={"rope_scaling": None},
    ),
    "gpt_oss": Family(
        (*_ATTENTION, "self_attn.sinks"),
        experts="mlp.experts",
        router="mlp.router",
        experts_key="num_local_experts",
        defaults={"head_dim": 64, "rms_norm_eps": 1e-5, "rope_theta": 1.5e5},
        fixed={"attention_bias": True, "swiglu_alpha": 1.702, "swiglu_limit": 7},
    ),
    "granitemoe": Family(
        experts="block_sparse_moe.switch_mlp",
        router="block_sparse_moe.router.layer",
        can_tie=True,
        experts_key="num_local_experts",
        defaults={"attention_bias": False, "logits_scaling": 1.0}
        | {f"{name}_multiplier": 1.0 for name in ("attention", "embedding", "residual")},
    ),
    "mixtral": Family(
        experts="block_sparse_moe.switch_mlp",
        router="block_sparse_moe.gate",
        biased=(),
        can_tie=True,
        experts_key="num_local_experts",
        defaults={"rms_norm_eps": 1e-5, "rope_theta": 1e6},
        fixed={"rope_scaling": None, "sliding_window": None},
    ),
    "olmoe": Family(
        _NORMED,
        needed=_NORMED,
        can_tie=True,
        defaults={"rms_norm_eps": 1e-5},
        fixed={"clip_qkv": None},
    ),
    "phimoe": Family(
        experts="block_sparse_moe.switch_mlp",
        router="block_sparse_moe.gate",
        experts_key="num_local_experts",
        defaults={"rms_norm_eps": 1e-5, "rope_theta": 1e6},
        fixed={"attention_bias": True, "lm_head_bias": True},
    ),
    "qwen2_moe": Family(
        (*_ATTENTION, *_mlp("mlp"), *_SHARED_EXPERT),
        biased=_ATTENTION[:3],
        fixed=_QWEN3_DEFAULTS
        | {"qkv_bias": True, "rope_scaling": None, "use_sliding_window": False},
    ),
    "qwen3_moe": Family(
        _QWEN3_MODULES,
        needed=_NORMED,
        biased=(),
        can_tie=True,
        defaults=_QWEN3_DEFAULTS,
        fixed=_QWEN3_FIXED,
    ),
    "qwen3_next": Family(
        (*_QWEN3_MODULES, *_SHARED_EXPERT, *_DELTA_NET),
        needed=(),
        can_tie=True,
        shifted=("_layernorm.weight", ".q_norm.weight", ".k_norm.weight", "model.norm.weight"),
        defaults=_QWEN3_DEFAULTS
        | {"head_dim": 256, "norm_topk_prob": True, "partial_rotary_factor": 0.25},
    ),
    "qwen3_vl_moe": Family(
        _QWEN3_MODULES,
        needed=_NORMED,
        root="language_model.",
        defaults=_QWEN3_DEFAULTS | {"norm_topk_prob": True, "rope_theta": 5e5},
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
