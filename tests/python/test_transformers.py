"""Each family's block, loaded from a checkpoint, against the model's own code in float32."""

import importlib
import re

import pytest

import oracle
import samples
from switchglu import MoeBlock
from with_torch import to_array, torch

transformers = pytest.importorskip("transformers")

SIZES = {
    "hidden_size": 64,
    "num_attention_heads": 4,
    "intermediate_size": 48,
    "moe_intermediate_size": 48,
    "shared_expert_intermediate_size": 96,
    "num_local_experts": 32,
    "num_experts": 32,
    "n_routed_experts": 32,
    "num_experts_per_tok": 4,
}
GROUPED = {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 1.7}
CASES = [
    ("deepseek_v2", {}),
    ("deepseek_v2", {"topk_method": "group_limited_greedy", **GROUPED}),
    ("deepseek_v3", {}),
    ("deepseek_v3", {"norm_topk_prob": False, **GROUPED}),
    ("deepseek_v32", {}),
    ("deepseek_v4", {"num_hidden_layers": 1, "mlp_layer_types": ["moe"], "swiglu_limit": 1.0}),
    ("glm4_moe", {}),
    ("gpt_oss", {}),
    ("granitemoe", {}),
    ("mixtral", {}),
    ("olmoe", {}),
    ("qwen2_moe", {}),
    ("qwen2_moe", {"shared_expert_intermediate_size": 80}),
    ("qwen3_5_moe_text", {}),
    ("qwen3_moe", {"norm_topk_prob": True}),
    ("qwen3_moe", {"norm_topk_prob": False}),
    ("qwen3_next", {}),
    ("qwen3_vl_moe_text", {}),
]


def their_block(config):
    family = config.model_type.removesuffix("_text")
    code = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    (name,) = (n for n in vars(code) if re.search(r"(MoeBlock|MoE|V2Moe|OssMLP)$", n))
    block = getattr(code, name)(config, *[0] * (family == "deepseek_v4")).eval()
    torch.manual_seed(0)
    for tensor in block.state_dict().values():
        tensor.normal_(0, 0.15)
    return block


def in_mlx_layout(block):
    state = block.state_dict()
    gate_up, down = state.pop("experts.gate_up_proj"), state.pop("experts.down_proj")
    gate, up = gate_up.chunk(2, 1)
    if (biases := state.pop("experts.gate_up_proj_bias", None)) is not None:
        gate, up, down = gate_up[..., ::2].mT, gate_up[..., 1::2].mT, down.mT
        state["experts.gate_proj.bias"] = biases[:, ::2]
        state["experts.up_proj.bias"] = biases[:, 1::2]
        state["experts.down_proj.bias"] = state.pop("experts.down_proj_bias")
    for name, weight in {"gate": gate, "up": up, "down": down}.items():
        state[f"experts.{name}_proj.weight"] = weight
    return {f"{samples.BLOCK}.{name}": tensor.numpy() for name, tensor in state.items()}


@pytest.mark.parametrize(("family", "settings"), CASES, ids=str)
def test_block_matches_the_model(tmp_path, device, family, settings):
    kind = transformers.CONFIG_MAPPING[family]
    sizes = {name: size for name, size in SIZES.items() if name in kind().to_dict()}
    config = kind(**sizes | settings)
    theirs = their_block(config)
    samples.write_file(tmp_path / "model.safetensors", in_mlx_layout(theirs))
    config.to_json_file(tmp_path / "config.json", use_diff=False)

    x = torch.randn(2, 25, config.hidden_size)
    with torch.no_grad():
        expected = theirs(x)
    y = MoeBlock.load(tmp_path, samples.BLOCK, device=device)(x.to(device))
    oracle.assert_close(to_array(y), to_array(expected[0] if family == "gpt_oss" else expected))
