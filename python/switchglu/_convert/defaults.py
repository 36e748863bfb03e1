"""The value that transformers gives each setting that a family's config.json leaves out.

mlx-lm has other defaults, or none, so the converter writes all of these out. Settings that
transformers derives from others, such as most families' `head_dim`, are in config.py.
"""

from typing import Any


def _decoder(
    vocab: int, hidden: int, intermediate: int, layers: int, heads: int, context: int, **others: Any
) -> dict[str, Any]:
    return {
        "vocab_size": vocab,
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "max_position_embeddings": context,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e4,
    } | others


_MLA = {
    "attention_bias": False,
    "kv_lora_rank": 512,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
_ALL_SPARSE = {"decoder_sparse_step": 1, "mlp_only_layers": []}

# fmt: off
_GEMMA4 = _decoder(
    262144, 2304, 9216, 30, 8, 131072,
    num_key_value_heads=4, head_dim=256, attention_bias=False, attention_k_eq_v=False,
    sliding_window=512, num_kv_shared_layers=0, use_double_wide_mlp=False, enable_moe_block=False,
    hidden_size_per_layer_input=256, final_logit_softcapping=None, tie_word_embeddings=True,
)

DEFAULTS: dict[str, dict[str, Any]] = {
    "deepseek_v2": _decoder(
        102400, 4096, 11008, 32, 32, 2048, **_MLA,
        n_routed_experts=64, n_shared_experts=2, moe_intermediate_size=1407,
        first_k_dense_replace=0, routed_scaling_factor=1.0, topk_method="greedy",
    ),
    "deepseek_v3": _decoder(
        129280, 7168, 18432, 61, 128, 4096, **_MLA, num_key_value_heads=128,
        n_routed_experts=256, n_shared_experts=1, moe_intermediate_size=2048, num_experts_per_tok=8,
        first_k_dense_replace=3, routed_scaling_factor=2.5, norm_topk_prob=True,
        n_group=8, topk_group=4,
    ),
    "gemma4": _GEMMA4,
    "gemma4_text": _GEMMA4,
    "glm4_moe": _decoder(
        151552, 4096, 10944, 46, 96, 131072, rms_norm_eps=1e-5,
        num_key_value_heads=8, attention_bias=False, use_qk_norm=False, partial_rotary_factor=0.5,
        n_routed_experts=128, n_shared_experts=1, moe_intermediate_size=1408, num_experts_per_tok=8,
        first_k_dense_replace=1, routed_scaling_factor=1.0, norm_topk_prob=True,
        n_group=1, topk_group=1,
    ),
    "gpt_oss": _decoder(
        201088, 2880, 2880, 36, 64, 131072, rms_norm_eps=1e-5, rope_theta=1.5e5,
        num_key_value_heads=8, head_dim=64, attention_bias=True, sliding_window=128,
        num_local_experts=128, num_experts_per_tok=4,
        rope_parameters={
            "rope_type": "yarn", "factor": 32.0, "beta_fast": 32.0, "beta_slow": 1.0,
            "truncate": False, "original_max_position_embeddings": 4096,
        },
    ),
    "granitemoe": _decoder(
        32000, 4096, 11008, 32, 32, 2048, attention_bias=False,
        num_local_experts=8, num_experts_per_tok=2, logits_scaling=1.0,
        attention_multiplier=1.0, embedding_multiplier=1.0, residual_multiplier=1.0,
    ),
    "mixtral": _decoder(
        32000, 4096, 14336, 32, 32, 131072, rms_norm_eps=1e-5, rope_theta=1e6,
        num_key_value_heads=8, num_local_experts=8, num_experts_per_tok=2,
    ),
    "olmoe": _decoder(
        50304, 2048, 2048, 16, 16, 4096, rms_norm_eps=1e-5, attention_bias=False,
        num_experts=64, num_experts_per_tok=8, norm_topk_prob=False,
    ),
    "phimoe": _decoder(
        32064, 4096, 6400, 32, 32, 131072, rms_norm_eps=1e-5, rope_theta=1e6,
        num_key_value_heads=8, attention_bias=False, lm_head_bias=False,
        num_local_experts=16, num_experts_per_tok=2,
    ),
    "qwen2_moe": _decoder(
        151936, 2048, 5632, 24, 16, 32768, **_ALL_SPARSE, num_key_value_heads=16, qkv_bias=True,
        num_experts=60, moe_intermediate_size=1408, shared_expert_intermediate_size=5632,
        num_experts_per_tok=4, norm_topk_prob=False,
    ),
    "qwen3_moe": _decoder(
        151936, 2048, 6144, 24, 32, 32768, **_ALL_SPARSE,
        num_key_value_heads=4, attention_bias=False,
        num_experts=128, moe_intermediate_size=768, num_experts_per_tok=8, norm_topk_prob=False,
    ),
    "qwen3_next": _decoder(
        151936, 2048, 5632, 48, 16, 32768, **_ALL_SPARSE,
        num_key_value_heads=2, head_dim=256, attention_bias=False, partial_rotary_factor=0.25,
        linear_conv_kernel_dim=4, linear_key_head_dim=128, linear_value_head_dim=128,
        linear_num_key_heads=16, linear_num_value_heads=32,
        num_experts=512, moe_intermediate_size=512, shared_expert_intermediate_size=512,
        num_experts_per_tok=10, norm_topk_prob=True,
    ),
    "qwen3_vl_moe": _decoder(
        151936, 2048, 5632, 24, 16, 128000, **_ALL_SPARSE, rope_theta=5e5,
        num_key_value_heads=16, attention_bias=False,
        num_experts=60, moe_intermediate_size=1408, num_experts_per_tok=4,
    ),
}
# fmt: on
