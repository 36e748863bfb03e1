"""Tiny checkpoints for vLLM. Only their routed experts are quantized, as its CPU build needs."""

import copy
import json
import re
from functools import partial

import schemes
import tiny_models
from with_torch import torch

EXPERTS = re.compile(r".*\.experts\..*")
DENSE = ["lm_head", "self_attn", "mlp.gate", "mixer.gate", "shared_experts"]
DENSE += ["in_proj", "out_proj", "conv1d", "[qkvo]_proj"]
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "mscale": 1.0, "mscale_all_dim": 1.0}
YARN |= {"original_max_position_embeddings": 64}
# vLLM's attention kernels take only the published head sizes.
SETTINGS = {
    "qwen3_moe": {},
    "mixtral": {},
    "olmoe": {},
    "gpt_oss": {},
    "gemma4_text": {},
    "qwen3_5_moe_text": tiny_models.HYBRID
    | {"linear_key_head_dim": 128, "linear_value_head_dim": 128},
    "deepseek_v3": {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
    | {"v_head_dim": 128, "n_routed_experts": 8, "n_group": 2, "routed_scaling_factor": 2.5}
    | {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "rope_parameters": YARN},
    "nemotron_h": tiny_models.NEMOTRON | {"n_groups": 2},
}


def sparing(writer, **settings):
    """Adds `settings`, which name the modules that are not quantized, to a writer's config."""

    def write(tensors, folder):
        stored = writer({n: t for n, t in tensors.items() if EXPERTS.fullmatch(n)}, folder)
        config = json.loads((folder / "config.json").read_text())["quantization_config"]
        schemes.set_quantization(folder, config | settings)
        return stored

    return write


def preset(name, **changes):
    return sparing(schemes.with_preset(name, **changes), ignore=[r"re:(?!.*\.experts(\.|$)).*"])


def modelopt(algorithm, quantize):
    writer = schemes.with_modelopt(algorithm, schemes.each_matrix(quantize))
    return sparing(writer, ignore=[f"*{name}*" for name in DENSE], group_size=16)


ATTENTION = [f"model.layers.{i}.self_attn.{p}_proj" for i in range(2) for p in "qkvo"]
ROUTERS = [f"model.layers.{i}.mlp.gate" for i in range(2)]
fp8 = partial(sparing, ignored_layers=[*ATTENTION, *ROUTERS, "lm_head"])
awq = schemes.declared(
    schemes.awq, {"quant_method": "awq", "bits": 4, "zero_point": True}, group_size=128
)
static_fp8 = schemes.declared(
    schemes.each_matrix(schemes.tensor_fp8), {"quant_method": "fp8", "activation_scheme": "static"}
)
FORMATS = {
    "unquantized": lambda tensors, folder: ({}, {}),
    "awq": sparing(awq, modules_to_not_convert=DENSE),
    "gptq": sparing(schemes.with_gptq(4, 128, True, "gptq")),
    "gptq-v2-8-bits": sparing(schemes.with_gptq(8, -1, True, "gptq_v2")),
    "int4": preset("W4A16"),
    "int4-asymmetric": preset("W4A16_ASYM"),
    "fp8-blocks": fp8(schemes.with_fp8([128, 128])),
    "fp8-tensors": fp8(static_fp8),
    "fp8-compressed-blocks": preset("FP8_BLOCK"),
    "fp8-rows": preset("FP8_DYNAMIC"),
    "fp8-modelopt": modelopt("FP8", schemes.tensor_fp8),
    "nvfp4-modelopt": modelopt("NVFP4", schemes.nvfp4),
    "nvfp4-compressed": preset("NVFP4"),
    "mxfp4-compressed": preset("MXFP4A16"),
    "mxfp4-compressed-w4a4": preset("MXFP4"),
    "mxfp4": schemes.MXFP4,
    "int4-fp8": preset("W4AFP8", storage="pack-quantized"),
    "int8-int8": preset("W8A8"),
    "mxfp4-fp8": preset("MXFP4XFP8"),
}


def write(folder, family, form, width=128, negate=False, **sizes):
    """Writes a checkpoint, and returns a float32 transformers model with the weights it means.

    `width` is the experts' intermediate size. `negate` changes the sign of their outputs.
    """
    is_plain = family in ("mixtral", "olmoe", "gpt_oss")
    sizes |= {"intermediate_size" if is_plain else "moe_intermediate_size": width}
    model = tiny_models.build(family, **SETTINGS[family] | sizes).bfloat16().float()
    if family == "gemma4_text":  # It does not scale its queries, and a sharp softmax is noisy.
        for layer in model.model.layers:
            layer.self_attn.q_norm.weight.data /= 8
    (negated(model) if negate else model).save_pretrained(folder / "source")
    meant = schemes.write_quantized(folder / "source", folder, FORMATS[form])
    schemes.write_tensors(folder / "source", meant)
    return type(model).from_pretrained(folder / "source", dtype=torch.float32, use_kernels=False)


def negated(model):
    model = copy.deepcopy(model)
    for experts in tiny_models.experts_of(model):
        experts.down_proj.data.neg_()
    return model
