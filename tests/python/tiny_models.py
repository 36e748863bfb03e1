"""A tiny random transformers model of each family. Importing this skips without transformers."""

import copy
import functools

import pytest

import oracle
import switchglu
from with_torch import to_array, torch

transformers = pytest.importorskip("transformers")
Layer = pytest.importorskip("switchglu.torch").SwitchGLU

LAYERS = 2
COMMON = {
    "vocab_size": 128,
    "hidden_size": 128,
    "intermediate_size": 64,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
ROUTED = {"num_experts_per_tok": 2}
LOCAL = ROUTED | {"num_local_experts": 4}
QWEN = ROUTED | {"num_experts": 4, "moe_intermediate_size": 64}
DEEPSEEK = ROUTED | {"n_routed_experts": 4, "moe_intermediate_size": 64, "first_k_dense_replace": 0}
DEEPSEEK |= {"n_group": 1, "topk_group": 1}
GEMMA = {
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 64,
    "head_dim": 64,
    "global_head_dim": 64,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 30.0,
    "pad_token_id": 127,
    "layer_types": ["sliding_attention", "full_attention"],
}
HYBRID = QWEN | {
    "shared_expert_intermediate_size": 64,
    "head_dim": 64,
    "full_attention_interval": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
SETTINGS = {
    "deepseek_v3": DEEPSEEK
    | {"q_lora_rank": 64, "kv_lora_rank": 64, "qk_nope_head_dim": 64, "qk_rope_head_dim": 16}
    | {"v_head_dim": 32},
    "gemma4": GEMMA,
    "gemma4_text": GEMMA,
    "glm4_moe": DEEPSEEK | {"head_dim": 64},
    "gpt_oss": LOCAL | {"head_dim": 64, "max_position_embeddings": 131072},
    "granitemoe": LOCAL | {"tie_word_embeddings": True, "attention_multiplier": 0.125},
    "mixtral": LOCAL,
    "olmoe": ROUTED | {"num_experts": 4},
    "phimoe": LOCAL | {"attention_bias": True, "lm_head_bias": True},
    "qwen2_moe": QWEN | {"shared_expert_intermediate_size": 128},
    "qwen3_5_moe": HYBRID,
    "qwen3_moe": QWEN | {"head_dim": 64, "norm_topk_prob": True},
    "qwen3_next": HYBRID,
    "qwen3_vl_moe": QWEN
    | {"head_dim": 64, "rope_scaling": {"rope_type": "default", "mrope_section": [12, 10, 10]}},
}
FAMILIES = list(SETTINGS)
NEMOTRON = ROUTED | {
    "layers_block_type": ["mamba", "moe", "attention", "moe"],
    "num_hidden_layers": 4,
    "n_routed_experts": 4,
    "moe_intermediate_size": 64,
    "moe_shared_expert_intermediate_size": 64,
    "head_dim": 64,
    "mamba_num_heads": 8,
    "mamba_head_dim": 16,
    "ssm_state_size": 16,
    "n_groups": 1,
    "use_mamba_kernels": False,
}
VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "patch_size": 2}
VISION |= {"out_hidden_size": 128, "num_position_embeddings": 4, "deepstack_visual_indexes": []}
PROMPT = torch.randint(100, (2, 12), generator=torch.Generator().manual_seed(0))


def build(family, **changes):
    """In float32. No tensor is left at a value, such as 0 or 1, that would hide a mix-up."""
    settings = copy.deepcopy(COMMON | SETTINGS.get(family, {}) | changes)
    auto = transformers.AutoModelForCausalLM
    if family in ("qwen3_5_moe", "qwen3_vl_moe"):
        settings = {"text_config": settings, "vision_config": VISION}
        auto = transformers.AutoModelForImageTextToText
    elif family == "gemma4":
        settings = {"text_config": settings}
    torch.manual_seed(0)
    model = auto.from_config(transformers.CONFIG_MAPPING[family](**settings)).eval()
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor += 0.1 * torch.randn_like(tensor)
    return model


_built = functools.cache(build)


def model_of(family):
    return copy.deepcopy(_built(family))


def experts_of(model):
    return [module for name, module in model.named_modules() if name.endswith(".experts")]


def layers_of(model):
    return [module for module in model.modules() if isinstance(module, Layer)]


def rounded(matrix, **form):
    if form.get("mode") == "nvfp4":
        form["global_scale"] = float(matrix.abs().max())
    parts = switchglu.quantize(matrix, **form)
    form["group_size"] = matrix.shape[-1] // parts[1].shape[-1]
    return switchglu.dequantize(*parts, **form)


def with_rounded_experts(model, **form):
    """An unpatched copy that holds the weights that a patched one computes with."""
    model = copy.deepcopy(model)
    for experts in experts_of(model):
        for weight in (experts.gate_up_proj, experts.down_proj):
            for matrix in weight.data.mT if experts.is_transposed else weight.data:
                is_joint = weight is experts.gate_up_proj and experts.is_concatenated
                for part in matrix.chunk(2) if is_joint else [matrix]:
                    part.copy_(rounded(part, **form))
    return model


@torch.no_grad()
def logits(model):
    return model(PROMPT.to(model.device)).logits


def greedy(model, **options):
    prompt = PROMPT.to(model.device)
    mask = torch.ones_like(prompt)
    ids = model.generate(prompt, attention_mask=mask, max_new_tokens=6, do_sample=False, **options)
    return ids.tolist()


def counting_backend():
    """For torch.compile, with the number of the layer's operators in each graph that it gets."""
    counts = []

    def backend(graph, inputs):
        targets = [str(node.target) for node in graph.graph.nodes]
        counts.append(targets.count("switchglu.switch_glu.default"))
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    return backend, counts


def compiled_greedy(model):
    """`generate` compiles its steps itself, if the model's quantizer lets it."""
    backend, counts = counting_backend()
    how = transformers.CompileConfig(fullgraph=True, backend=backend, mode=None)
    how._compile_all_devices = True
    ids = greedy(model, cache_implementation="static", compile_config=how)
    assert counts == [LAYERS]
    return ids


def assert_close(actual, expected):
    oracle.assert_close(to_array(actual), to_array(expected.double()))


def assert_same_model(ours, theirs):
    assert len(layers_of(ours)) == LAYERS
    assert_close(logits(ours), logits(theirs))
    assert greedy(ours) == greedy(theirs)
