"""The config.json of each model. A format covers the modules that its published checkpoints do."""

from typing import Any

from switchglu.cli import shapes

QWEN3_30B = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "dtype": "bfloat16",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "rope_theta": 1e6,
    "tie_word_embeddings": False,
}
ROUTERS = [f"model.layers.{layer}.mlp.gate" for layer in range(48)]
INT4_WEIGHTS = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 128}
INT4 = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {"group_0": {"targets": ["Linear"], "weights": INT4_WEIGHTS}},
    "ignore": ["lm_head", *ROUTERS],
}
_GROUP = {"targets": ["Linear", "re:.*lm_head"], "weights": INT4_WEIGHTS | {"group_size": 64}}
_FLOATS = ["mlp.gate", "router.proj", "shared_expert_gate", "in_proj_a", "in_proj_b"]
INT4_WITH_HEAD = INT4 | {
    "config_groups": {"group_0": _GROUP},
    "ignore": [f"re:.*{name}$" for name in _FLOATS],
}
AWQ = {
    "quant_method": "awq",
    "version": "gemm",
    "bits": 4,
    "group_size": 128,
    "zero_point": True,
    "modules_to_not_convert": ROUTERS,
}
FP8 = {
    "quant_method": "fp8",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
    "modules_to_not_convert": ["lm_head", *ROUTERS],
}

# transformers' defaults for this family are gpt-oss-120b's, which has more layers and experts.
GPT_OSS_20B = {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "dtype": "bfloat16",
    "num_hidden_layers": 24,
    "num_local_experts": 32,
    "quantization_config": {"quant_method": "mxfp4"},
}

MODELS: dict[str, dict[str, Any]] = {
    "int4": QWEN3_30B | {"quantization_config": INT4},
    "awq": QWEN3_30B | {"quantization_config": AWQ, "dtype": "float16"},
    "fp8": QWEN3_30B | {"quantization_config": FP8},
    "gpt-oss": GPT_OSS_20B,
}


def _like_ours(name: str, architecture: str, text_type: str) -> dict[str, Any]:
    """One of `switchglu bench`'s models, with 4 bits in groups of 64 for the head too."""
    return shapes.MODELS[name] | {
        "architectures": [architecture],
        "model_type": text_type,
        "dtype": "bfloat16",
        "tie_word_embeddings": False,
        "quantization_config": INT4_WITH_HEAD,
    }


# vLLM has this family's text model only as `qwen4_exp`, which has no defaults for the indexer.
_QWEN4 = {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 256}
_QWEN4 |= {"indexer_budget": 2048, "indexer_compress_ratio": 4}
_QWEN4 |= {"ngram_vocab_size_base": 10_007}  # as small as the seeded model's

DECODER_MODELS = {
    "qwen3.5-35b-a3b": _like_ours("qwen3.5-35b-a3b", "Qwen3_5MoeForCausalLM", "qwen3_5_moe_text"),
    "qwen4-35b-a3b": _like_ours("qwen4-35b-a3b", "Qwen4ExpForCausalLM", "qwen4_exp_text") | _QWEN4,
    "gemma-4-26b-a4b": _like_ours("gemma-4-26b-a4b", "Gemma4ForCausalLM", "gemma4_text"),
}
