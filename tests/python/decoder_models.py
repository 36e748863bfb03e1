"""Tiny transformers models with the real head sizes, of the families that are more than GQA.

Every parameter is random, and windows and budgets are short enough for a prompt to outgrow them.
"""

import copy
from unittest import mock

import numpy as np
import pytest

from with_torch import to_array, torch

transformers = pytest.importorskip("transformers")

VOCABULARY, END = 203, 7
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 8192,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
HYBRID = {
    "head_dim": 256,
    "full_attention_interval": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
}
QWEN4 = HYBRID | {
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
    "hc_lowrank": 64,
    "ple_layer_ids": [1, 3],
    "ple_embed_dim": 1024,
    "ngram_vocab_size_base": 101,
    "split_ngram_parts": 4,
    "eos_token_id": END,
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 128,
    "indexer_budget": 96,
    "indexer_compress_ratio": 4,
    "output_gate_type": "sigmoid",
}
GEMMA = {
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 70,
    "head_dim": 256,
    "global_head_dim": 512,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 3.0,
    "intermediate_size": 192,
    "enable_moe_block": True,
    "num_experts": 6,
    "top_k_experts": 2,
    "moe_intermediate_size": 64,
    "pad_token_id": 0,
}
SETTINGS = {
    "qwen3_next": HYBRID | {"intermediate_size": 128, "mlp_only_layers": [1]},
    "qwen3_5_moe": HYBRID,
    "qwen4_moe": QWEN4 | {"indexer_head_dim": 256},
    "qwen4_exp": QWEN4,
    "gemma4": GEMMA,
    "glm4_moe": {"head_dim": 128, "use_qk_norm": True, "attention_bias": True}
    | {"intermediate_size": 128, "moe_intermediate_size": 64, "n_routed_experts": 6}
    | {"num_experts_per_tok": 2, "routed_scaling_factor": 2.5},
    "minimax_m2": {"head_dim": 128, "intermediate_size": 64, "num_local_experts": 6}
    | {"num_experts_per_tok": 2}
    | {
        "rope_parameters": {"rope_type": "default", "rope_theta": 5e6, "partial_rotary_factor": 0.5}
    },
}
FAMILIES = list(SETTINGS)
VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "patch_size": 2}
VISION |= {"out_hidden_size": 128, "num_position_embeddings": 4}
# The end token comes often enough to restart the n-grams, also twice in a row.
PROMPT = np.random.default_rng(0).integers(1, VOCABULARY, size=4200)
PROMPT[[5, 60, 61, 511]] = END
PROMPT = PROMPT.tolist()


def build(family, *, text_only=False, **changes):
    """In float32. Unless it is `text_only`, it has the other towers that it is published with."""
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"needs a transformers that has {family}")
    settings = copy.deepcopy(COMMON | SETTINGS[family] | changes)
    auto = transformers.AutoModelForCausalLM
    if f"{family}_text" in transformers.CONFIG_MAPPING:
        if text_only:
            family += "_text"
        else:
            settings = {"text_config": settings} | (
                {"vision_config": VISION} if "qwen" in family else {}
            )
            auto = transformers.AutoModelForImageTextToText
    torch.manual_seed(0)
    model = auto.from_config(transformers.CONFIG_MAPPING[family](**settings)).eval()
    for name, tensor in model.state_dict().items():
        if not tensor.is_floating_point():
            continue
        if name.endswith("A_log"):  # Some heads remember a few tokens, and some thousands.
            tensor.copy_(torch.linspace(-8, 1, len(tensor)))
        elif tensor.ndim == 1:
            tensor += 0.15 * torch.randn_like(tensor)
        else:
            is_table = "embed" in name
            tensor.normal_(0, 0.3 if is_table else tensor.shape[-1] ** -0.5)
        if "gemma" in family and "q_norm" in name:  # It does not scale its attention's logits.
            tensor /= 16
    return model


def stable_topk(scores, k, dim=-1):
    """An indexer's scores tie at zero, and `topk` leaves open which of those it takes."""
    ordered = scores.sort(dim=dim, descending=True, stable=True)
    return torch.return_types.topk([each.narrow(dim, 0, k) for each in ordered])


def logits_of(model, ids):
    with torch.no_grad(), mock.patch.object(torch.Tensor, "topk", stable_topk):
        return to_array(model(torch.tensor([ids]), use_cache=False).logits[0].float())


def error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)
