"""Hugging Face checkpoints of each family, in each layout, against the model's own code."""

import json
import re

import numpy as np
import pytest
from typer.testing import CliRunner

import samples
from switchglu import Model, SwitchGLU, dequantize, quantize
from switchglu.cli import app
from with_torch import to_array, torch

transformers = pytest.importorskip("transformers")

QUANTIZE = ["quantize", "--group-size", "32"]
SIZES = {
    "vocab_size": 203,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 96,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 64,
    "num_local_experts": 6,
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 1024,
    "eos_token_id": None,
    "pad_token_id": None,
}
WINDOW = {"use_sliding_window": True, "sliding_window": 37}
KEY_HEADS = "num_key_value_heads"
NO_KEY_HEADS = {"without": [KEY_HEADS]}
GRANITE = {
    "tie_word_embeddings": True,
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.4,
    "logits_scaling": 2.5,
}


def yarn(**more):
    usual = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 8.0}
    return {"rope_parameters": usual | {"original_max_position_embeddings": 128} | more}


def heads(queries, keys):
    return {"hidden_size": 16 * queries, "num_attention_heads": queries, KEY_HEADS: keys}


CASES = [
    ("gpt_oss", {"sliding_window": 70, **yarn(truncate=False)}),
    ("gpt_oss", {"sliding_window": 5, "head_dim": 32, **yarn(truncate=True)}),
    ("granitemoe", GRANITE),
    ("mixtral", {"num_key_value_heads": 1}),
    ("mixtral", {"sliding_window": 64, "head_dim": 48, "num_attention_heads": 6}),
    ("mixtral", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}}),
    ("olmoe", {}),
    ("olmoe", {"clip_qkv": 0.7, "num_key_value_heads": 4}),
    ("qwen2_moe", {}),
    ("qwen2_moe", {"mlp_only_layers": [0], "shared_expert_intermediate_size": 80, **WINDOW}),
    ("qwen3_moe", {"head_dim": 128, "num_attention_heads": 20, "num_key_value_heads": 1}),
    ("qwen3_moe", {"decoder_sparse_step": 2, "attention_bias": True, **WINDOW}),
    ("qwen3_moe", {"tie_word_embeddings": True, **yarn(mscale=0.7, mscale_all_dim=1.3)}),
]
PROMPT = np.random.default_rng(0).integers(203, size=150).tolist()


def randomized(model):
    torch.manual_seed(0)
    for name, tensor in model.state_dict().items():
        tensor.normal_(1 if "norm" in name else 0, 0.15)
    return model.eval()


def their_model(family, **settings):
    config = transformers.AutoConfig.for_model(family, **SIZES | settings)
    return randomized(transformers.AutoModelForCausalLM.from_config(config))


def their_logits(model, ids):
    with torch.no_grad():
        return to_array(model(torch.tensor([ids])).logits[0].float())


def error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def round_weights(model, family, **how):
    """Gives the model the values that the quantization policy should leave it with."""
    mode = how.get("mode", "affine")
    bits = how.get("bits", 8 if "fp8" in mode else 4)
    kept = r"visual|vision|conv1d|router|mlp\.gate\.|shared_expert_gate"
    kept += "|kv_b_proj" if family == "deepseek_v3" else ""
    is_tied = model.lm_head.weight is model.get_input_embeddings().weight
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    for name, tensor in model.state_dict().items():
        if tensor.ndim < 2 or name.endswith("bias") or re.search(kept, name):
            continue
        own = {"group_size": {"affine": 64, "nvfp4": 16, "fp8": 64}.get(mode, 32)} | how
        is_table = re.search("embed_tokens|lm_head", name)
        if (is_table and (is_tied or mode != "affine" or bits < 4)) or (
            family == "granitemoe" and re.search("self_attn|lm_head", name)
        ):
            own = own if (mode, bits) == ("affine", 8) else {"bits": 8, "group_size": 64}
        elif bits < 4 and ".experts." not in name:
            own = {"bits": 4, "group_size": 32 if tensor.shape[-1] % 64 else 64}
        matrix = tensor.mT if family == "gpt_oss" and ".experts." in name else tensor
        if matrix.shape[-1] % own["group_size"] == 0:
            matrix.copy_(dequantize(*quantize(matrix, **own), **own))
    return model


def assert_same(ours, theirs):
    """The prompt's logits, and that each decoded token is the likeliest within rounding."""
    new = ours.generate(PROMPT, 50, temperature=0)
    expected = their_logits(theirs, PROMPT + new[:-1])[len(PROMPT) - 1 :]
    assert error(ours.logits(PROMPT), expected[0]) < 1e-4
    assert (expected.max(1) - expected[np.arange(50), new]).max() < 1e-3


@pytest.mark.parametrize("as_published", [True, False])
@pytest.mark.parametrize(("family", "settings"), CASES)
def test_a_family(family, settings, as_published, device, tmp_path):
    theirs = their_model(family, **settings)
    theirs.save_pretrained(tmp_path, save_original_format=as_published)
    assert_same(Model.load(tmp_path, device=device), theirs)


def saved_with(folder, theirs, *, without=(), **settings):
    theirs.save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    kept = {key: value for key, value in config.items() if key not in without}
    (folder / "config.json").write_text(json.dumps(kept | settings))
    return folder


@pytest.mark.parametrize(
    ("family", "settings", "edits"),
    [
        (
            "qwen2_moe",
            {"num_hidden_layers": 29, **WINDOW},
            {"without": ["layer_types", "max_window_layers"]},
        ),
        ("qwen3_moe", yarn(), {"original_max_position_embeddings": 32}),
        ("qwen3_moe", WINDOW, {"sliding_window": None}),
        ("qwen3_moe", WINDOW, {"without": ["sliding_window"]}),
        ("qwen3_moe", heads(8, 4), NO_KEY_HEADS),
        ("qwen2_moe", heads(32, 16), NO_KEY_HEADS),
        ("mixtral", heads(16, 8), NO_KEY_HEADS),
        ("olmoe", heads(4, 4), NO_KEY_HEADS),
        ("gpt_oss", heads(16, 8) | {"head_dim": 64}, {"without": [KEY_HEADS, "head_dim"]}),
    ],
)
def test_an_edited_config_means_what_it_does_in_transformers(family, settings, edits, tmp_path):
    folder = saved_with(tmp_path, their_model(family, **settings), **edits)
    assert_same(Model.load(folder), transformers.AutoModelForCausalLM.from_pretrained(folder))


def test_null_key_heads_are_one_for_each_query_head(tmp_path):
    theirs = their_model("mixtral", **heads(16, 16))
    assert_same(Model.load(saved_with(tmp_path, theirs, num_key_value_heads=None)), theirs)


def test_tensors_that_do_not_suit_their_model(tmp_path):
    theirs = their_model("granitemoe", logits_scaling=2.0)
    theirs.lm_head.bias = torch.nn.Parameter(torch.ones(203))
    with pytest.raises(ValueError, match="no place in a model that scales its logits"):
        Model.load(saved_with(tmp_path, theirs))
    theirs = their_model("mixtral")
    theirs.model.layers[1].mlp = their_model("mixtral", hidden_size=128).model.layers[1].mlp
    with pytest.raises(ValueError, match=r"has 128 inputs, but config\.json says 64"):
        Model.load(saved_with(tmp_path, theirs))


def saved_without(folder, theirs, ending, added=(), **settings):
    safetensors = pytest.importorskip("safetensors.torch")
    path = saved_with(folder, theirs, **settings) / "model.safetensors"
    if not settings:
        Model.load(folder)  # The positive control.
    tensors = safetensors.load(path.read_bytes())
    kept = {name: tensor for name, tensor in tensors.items() if not re.search(ending, name)}
    safetensors.save_file(kept | {name: torch.ones(64) for name in added}, path)
    return folder


@pytest.mark.parametrize(
    ("family", "dropped", "named"),
    [
        ("qwen2_moe", "shared_expert_gate", "mlp.shared_expert_gate"),
        ("qwen2_moe", "shared_expert", "mlp.shared_expert"),
        ("qwen2_moe", "k_proj.bias", "k_proj.bias"),
        ("gpt_oss", "o_proj.bias", "o_proj.bias"),
        ("gpt_oss", "router.bias", "router.bias"),
        ("gpt_oss", "down_proj_bias", "down_proj"),
    ],
)
def test_a_missing_tensor_is_refused_though_the_rest_would_run(family, dropped, named, tmp_path):
    folder = saved_without(tmp_path / "source", their_model(family), dropped)
    with pytest.raises(ValueError, match=f"{named}.* is missing"):
        Model.load(folder)
    result = CliRunner().invoke(app, [*QUANTIZE, str(folder), str(tmp_path / "out")])
    assert named.removeprefix("mlp.") in str(result.exception)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("added", "settings", "message"),
    [
        (["model.layers.0.mlp.norm.weight"], {}, "0.mlp.norm.weight is not part"),
        (["model.layers.0.mlp.gate.weight"], {}, "0.mlp.gate.weight is not part"),
        (["model.layers.1.self_attn.rotary_emb.scale"], {}, "rotary_emb.scale has no place"),
        ([], {"attention_bias": True}, "q_proj.bias is missing"),
        ([], {"num_experts": 2}, "experts, but config.json says 2"),
        ([], {"dual_chunk_attention_config": {"chunk_size": 8}}, "dual_chunk_attention_config"),
    ],
)
def test_what_the_model_would_ignore_is_refused(added, settings, message, tmp_path):
    theirs = their_model("qwen3_moe", mlp_only_layers=[0])
    with pytest.raises(ValueError, match=message):
        Model.load(saved_without(tmp_path, theirs, "^$", added, **settings))


def test_a_tied_model_may_be_saved_with_only_its_head(tmp_path):
    theirs = their_model("granitemoe", tie_word_embeddings=True)
    (saved_with(tmp_path, theirs) / "model.safetensors").unlink()
    pytest.importorskip("safetensors.torch").save_model(theirs, tmp_path / "model.safetensors")
    assert_same(Model.load(tmp_path), theirs)
    assert CliRunner().invoke(app, [*QUANTIZE, str(tmp_path), str(tmp_path / "q")]).exit_code == 0
    assert Model.load(tmp_path / "q").vocab_size == theirs.config.vocab_size


def test_attention_that_is_not_causal_is_refused(tmp_path):
    theirs = their_model("mixtral")
    assert Model.load(saved_with(tmp_path, theirs, is_causal=True)).family == "mixtral"
    with pytest.raises(ValueError, match="is_causal is false"):
        Model.load(saved_with(tmp_path, theirs, is_causal=False))


@pytest.mark.parametrize("tied_in", [None, "model", "text_config"])
def test_qwen3_vl_as_published(tied_in, device, tmp_path):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
    text = SIZES | {"rope_parameters": rope, "tie_word_embeddings": bool(tied_in)}
    vision = {"depth": 1, "hidden_size": 16, "num_heads": 2, "intermediate_size": 8}
    config = transformers.Qwen3VLMoeConfig(
        text_config=text,
        vision_config=vision | {"out_hidden_size": 64, "deepstack_visual_indexes": []},
        tie_word_embeddings=bool(tied_in),
    )
    theirs = randomized(transformers.Qwen3VLMoeForConditionalGeneration(config))
    weights = {
        name: to_array((t.mT if ".experts." in name else t).contiguous())
        for name, t in theirs.state_dict().items()
        if not (tied_in and name == "lm_head.weight")
    }
    assert any(name.startswith("model.visual.") for name in weights)
    saved = json.loads(config.to_json_string(use_diff=False))
    saved["tie_word_embeddings"] = tied_in == "model"
    saved["text_config"]["tie_word_embeddings"] = tied_in == "text_config"
    assert_same(Model.load(samples.write_model(tmp_path, weights, **saved), device=device), theirs)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("family", ["gpt_oss", "granitemoe"])
def test_half_precision(family, dtype, device, tmp_path):
    # With every expert chosen, rounding cannot change a choice.
    theirs = their_model(family, num_experts_per_tok=6, attention_multiplier=0.1)
    theirs.to(getattr(torch, dtype)).save_pretrained(tmp_path)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    assert Model.load(tmp_path, device=device).dtype == (
        "float32" if device.type == "cpu" else dtype
    )
    assert_same(Model.load(tmp_path, device=device, dtype="float32"), theirs)
    ours = Model.load(tmp_path, device=device, dtype=dtype)
    assert error(ours.logits(PROMPT), their_logits(theirs, PROMPT)[-1]) < 3e-2


@pytest.mark.parametrize("how", [{"bits": 8, "group_size": 32}, {"bits": 3}, {"mode": "mxfp4"}])
def test_quantizing_while_loading(how, device, tmp_path):
    theirs = their_model("qwen2_moe", mlp_only_layers=[0], moe_intermediate_size=64)
    theirs.save_pretrained(tmp_path)
    ours = Model.load(tmp_path, device=device, **how)
    assert ours.weight_bytes < Model.load(tmp_path, device=device).weight_bytes / 2
    assert error(ours.logits(PROMPT), their_logits(theirs, PROMPT)[-1]) > 1e-3

    assert_same(ours, round_weights(theirs, "qwen2_moe", **how))


def test_experts_that_cannot_be_quantized_are_refused(tmp_path):
    their_model("gpt_oss").save_pretrained(tmp_path)
    assert Model.load(tmp_path, group_size=32).family == "gpt_oss"
    with pytest.raises(ValueError, match="rows of 96 weights, which are not whole groups"):
        Model.load(tmp_path, group_size=64)


def test_nvfp4_gets_a_global_scale_for_tiny_weights(tmp_path):
    theirs = their_model("mixtral")
    theirs.save_pretrained(tmp_path)
    logits = Model.load(tmp_path, mode="nvfp4").logits(PROMPT)
    assert np.corrcoef(logits, their_logits(theirs, PROMPT)[-1])[0, 1] > 0.5
    for layer in theirs.model.layers:
        layer.mlp.experts.gate_up_proj.data[:, 96:] *= 2**-20
        layer.mlp.experts.down_proj.data *= 2**20
    theirs.save_pretrained(tmp_path)
    assert error(Model.load(tmp_path, mode="nvfp4").logits(PROMPT), logits) < 1e-6


def test_a_joint_layer_loads_alone_only_where_its_order_is_known(tmp_path):
    theirs = their_model("gpt_oss")
    theirs.save_pretrained(tmp_path)
    prefix = "model.layers.1.mlp.experts"
    x, indices, scores = (torch.tensor(a) for a in samples.inputs((5,), hidden=64, experts=6))
    with torch.no_grad():
        expected = theirs.get_submodule(prefix)(x, indices, scores)
    assert error(SwitchGLU.load(tmp_path, prefix)(x, indices, scores), expected) < 2e-5

    with pytest.raises(ValueError, match="say whether it is interleaved"):
        SwitchGLU.from_weights(theirs.state_dict(), prefix)
    told = {"interleaved": True, "activation": "clipped_swiglu"}
    layer = SwitchGLU.from_weights(theirs.state_dict(), prefix, **told)
    assert error(layer(x, indices, scores), expected) < 2e-5
    (tmp_path / "config.json").write_text('{"model_type": "other"}')
    with pytest.raises(ValueError, match="not known for the model_type 'other'"):
        SwitchGLU.load(tmp_path, prefix)
    assert error(SwitchGLU.load(tmp_path, prefix, **told)(x, indices, scores), expected) < 2e-5
