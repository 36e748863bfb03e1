"""Published models and their expert layers, for benchmarks that need no weights."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Shape:
    hidden_size: int
    intermediate_size: int
    experts: int
    top_k: int
    mode: str = "affine"
    bias: bool = False
    activation: str = "swiglu"


DEFAULT_SHAPE = "qwen3-30b-a3b"
SHAPES = {
    DEFAULT_SHAPE: Shape(2048, 768, 128, 8),
    "qwen3.5-35b-a3b": Shape(2048, 512, 256, 8),
    "qwen3-next-80b-a3b": Shape(2048, 512, 512, 10),
    "qwen4-35b-a3b": Shape(2048, 512, 256, 8),
    "qwen3.8-flash-next": Shape(2560, 640, 512, 10),
    "gemma-4-26b-a4b": Shape(2816, 704, 128, 8, activation="geglu"),
    "glm-4.5-air": Shape(4096, 1408, 128, 8),
    "minimax-m2": Shape(3072, 1536, 256, 8),
    "gpt-oss-20b": Shape(2880, 2880, 32, 4, mode="mxfp4", bias=True, activation="clipped_swiglu"),
    "gpt-oss-120b": Shape(2880, 2880, 128, 4, mode="mxfp4", bias=True, activation="clipped_swiglu"),
    "mixtral-8x7b": Shape(4096, 14336, 8, 2),
    "qwen1.5-moe": Shape(2048, 1408, 60, 4),
    "deepseek-v3": Shape(7168, 2048, 256, 8),
}


def _config(
    name: str, family: str, layers: int, heads: tuple[int, int, int], vocabulary: int
) -> dict[str, Any]:
    shape = SHAPES[name]
    return {
        "model_type": family,
        "num_hidden_layers": layers,
        "hidden_size": shape.hidden_size,
        "moe_intermediate_size": shape.intermediate_size,
        "num_experts": shape.experts,
        "num_experts_per_tok": shape.top_k,
        **dict(zip(("num_attention_heads", "num_key_value_heads", "head_dim"), heads, strict=True)),
        "attention_bias": shape.bias,
        "vocab_size": vocabulary,
        "max_position_embeddings": 32768,
    }


_YARN = {"rope_type": "yarn", "factor": 32, "original_max_position_embeddings": 4096}
_QWEN4 = {"ple_layer_ids": [2], "eos_token_id": 248044, "output_gate_type": "sigmoid"}
_QWEN4 |= {"partial_rotary_factor": 0.25}
_FLASH_NEXT = {"linear_num_value_heads": 48, "indexer_head_dim": 128}
_GEMMA = {
    "enable_moe_block": True,
    "top_k_experts": SHAPES["gemma-4-26b-a4b"].top_k,
    "intermediate_size": 2112,
    "sliding_window": 1024,
    "global_head_dim": 512,
    "num_global_key_value_heads": 2,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 30.0,
}
# What is left out has its family's default.
MODELS = {
    DEFAULT_SHAPE: _config(DEFAULT_SHAPE, "qwen3_moe", 48, (32, 4, 128), 151936)
    | {"norm_topk_prob": True},
    "gpt-oss-20b": _config("gpt-oss-20b", "gpt_oss", 24, (64, 8, 64), 201088)
    | {"rope_scaling": _YARN},
    "gpt-oss-120b": _config("gpt-oss-120b", "gpt_oss", 36, (64, 8, 64), 201088)
    | {"rope_scaling": _YARN},
    "mixtral-8x7b": _config("mixtral-8x7b", "mixtral", 32, (32, 8, 128), 32000),
    "qwen1.5-moe": _config("qwen1.5-moe", "qwen2_moe", 24, (16, 16, 128), 151936)
    | {"shared_expert_intermediate_size": 5632},
    "qwen3-next-80b-a3b": _config("qwen3-next-80b-a3b", "qwen3_next", 48, (16, 2, 256), 151936)
    | {"shared_expert_intermediate_size": 512},
    "qwen3.5-35b-a3b": _config("qwen3.5-35b-a3b", "qwen3_5_moe", 40, (16, 2, 256), 248320)
    | {"shared_expert_intermediate_size": 512},
    "qwen4-35b-a3b": _config("qwen4-35b-a3b", "qwen4_moe", 40, (16, 2, 256), 248320)
    | {"shared_expert_intermediate_size": 512, **_QWEN4},
    "qwen3.8-flash-next": _config("qwen3.8-flash-next", "qwen4_exp", 48, (24, 2, 256), 248320)
    | {"shared_expert_intermediate_size": 640, **_QWEN4, **_FLASH_NEXT},
    "gemma-4-26b-a4b": _config("gemma-4-26b-a4b", "gemma4", 30, (16, 8, 256), 262144) | _GEMMA,
    "glm-4.5-air": _config("glm-4.5-air", "glm4_moe", 46, (96, 8, 128), 151552)
    | {"attention_bias": True, "intermediate_size": 10944, "n_shared_experts": 1},
    "minimax-m2": _config("minimax-m2", "minimax_m2", 62, (48, 8, 128), 200064)
    | {"rotary_dim": 64},
}


def find_shape(name: str) -> Shape:
    if shape := SHAPES.get(name.lower()):
        return shape
    raise ValueError(f"unknown shape {name!r}: expected one of {', '.join(SHAPES)}")


def is_random_model(name: str) -> bool:
    """Whether `name` means one of MODELS. A path of that name comes first."""
    return name.lower() in MODELS and not Path(name).exists()
