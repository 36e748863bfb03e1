"""The config.json of each model. A format covers the modules that its published checkpoints do."""

from typing import Any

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
