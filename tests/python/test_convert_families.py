"""`switchglu quantize` on each family and source format, loaded by mlx-lm and by `Model`."""

import copy
import json
import re
import shutil

import numpy as np
import pytest

import decoder_models
import samples
import test_families
from switchglu import Model, from_pretrained
from switchglu.cli.quantize import quantize as command
from switchglu.convert.config import FAMILIES
from test_convert_command import config_of, tensors_of, weight_of
from test_families import GRANITE, SIZES, error, randomized, round_weights, their_logits, yarn
from with_torch import to_array, torch

transformers = pytest.importorskip("transformers")

PROMPT = np.random.default_rng(0).integers(203, size=24).tolist()
# A dense layer's rows of 96 are not whole groups of 64, and so stay as they are.
WIDE = {"moe_intermediate_size": 64}
NARROW = {"intermediate_size": 64}
ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 300.0}}
DEEPSEEK = WIDE | {"n_routed_experts": 6, "first_k_dense_replace": 1, "n_shared_experts": 1}
LATENT = DEEPSEEK | {"kv_lora_rank": 64, "num_key_value_heads": 4, "v_head_dim": 16}
LATENT |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "n_group": 1, "topk_group": 1}
GEMMA = WIDE | {"enable_moe_block": True, "top_k_experts": 2, "hidden_size_per_layer_input": 0}
GEMMA |= {"head_dim": 16, "global_head_dim": 32, "sliding_window": 9}
GEMMA |= {"layer_types": ["sliding_attention", "full_attention"]}
NEXT = WIDE | ROPE | {"head_dim": 32, "full_attention_interval": 2}
NEXT |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
NEXT |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
CASES = [
    ("deepseek_v2", LATENT | ROPE | {"q_lora_rank": None}),
    ("deepseek_v3", LATENT | {"q_lora_rank": 64, **yarn(mscale=1.0, mscale_all_dim=1.0)}),
    ("gemma4_text", GEMMA | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}),
    ("gemma4_text", GEMMA | {"global_head_dim": 16, "final_logit_softcapping": 5.0}),
    ("glm4_moe", DEEPSEEK | ROPE | {"use_qk_norm": True, "attention_bias": True}),
    ("gpt_oss", NARROW | {"sliding_window": 9, **yarn(truncate=True)}),
    ("granitemoe", NARROW | ROPE | GRANITE),
    ("mixtral", NARROW | ROPE),
    ("olmoe", NARROW | ROPE),
    ("phimoe", NARROW | ROPE | {"attention_bias": True, "lm_head_bias": True}),
    ("qwen2_moe", WIDE | ROPE | {"tie_word_embeddings": True}),
    ("qwen3_moe", WIDE | ROPE | {"mlp_only_layers": [0], "tie_word_embeddings": True}),
    ("qwen3_next", NEXT),
]
NOT_IN_MODEL = {"deepseek_v2", "deepseek_v3", "phimoe"}


@pytest.fixture(scope="module")
def mlx_lm():
    return pytest.importorskip("mlx_lm")


def their_model(family, **settings):
    """transformers writes into the settings that it is given."""
    return test_families.their_model(family, **copy.deepcopy(settings))


def mlx_logits(mlx_lm, folder):
    import mlx.core as mx

    model, _ = mlx_lm.utils.load_model(folder)
    model.set_dtype(mx.float32)
    return np.array(model(mx.array([PROMPT]))[0])


def assert_holds(mlx_lm, folder, theirs, family, **how):
    unrounded = their_logits(theirs, PROMPT)
    expected = their_logits(round_weights(theirs, family, **how), PROMPT)
    assert error(unrounded, expected) > 1e-3
    assert error(mlx_logits(mlx_lm, folder), expected) < 1e-4
    assert error(their_logits(from_pretrained(folder), PROMPT), expected) < 1e-4
    if family not in NOT_IN_MODEL:
        assert error(Model.load(folder).logits(PROMPT), expected[-1]) < 1e-4


def test_every_family_has_a_case():
    """test_decoder_checkpoints.py has those of decoder_models.py."""
    assert {*dict(CASES), *decoder_models.FAMILIES, "qwen3_vl_moe"} == FAMILIES.keys()


@pytest.mark.parametrize("as_published", [True, False])
@pytest.mark.parametrize(("family", "settings"), CASES, ids=[family for family, _ in CASES])
def test_a_family(family, settings, as_published, mlx_lm, tmp_path, capsys):
    theirs = their_model(family, **settings)
    theirs.save_pretrained(tmp_path / "source", save_original_format=as_published)
    command(str(tmp_path / "source"), tmp_path / "out")
    assert "switchglu: warning" not in capsys.readouterr().err
    assert_holds(mlx_lm, tmp_path / "out", theirs, family)


@pytest.mark.parametrize("is_tied", [False, True])
def test_qwen3_vl_loses_its_vision_tower(is_tied, mlx_lm, tmp_path, capsys):
    rope = {"rope_type": "default", "rope_theta": 300.0, "mrope_section": [4, 2, 2]}
    vision = {"depth": 1, "hidden_size": 16, "num_heads": 2, "intermediate_size": 8}
    config = transformers.Qwen3VLMoeConfig(
        text_config=SIZES | WIDE | {"rope_parameters": rope, "tie_word_embeddings": is_tied},
        vision_config=vision | {"out_hidden_size": 64, "deepstack_visual_indexes": []},
        tie_word_embeddings=is_tied,
    )
    theirs = randomized(transformers.Qwen3VLMoeForConditionalGeneration(config))
    weights = {
        name: to_array((t.mT if ".experts." in name else t).contiguous())
        for name, t in theirs.state_dict().items()
        if not (is_tied and name == "lm_head.weight")
    }
    samples.write_model(tmp_path, weights, **json.loads(config.to_json_string(use_diff=False)))
    command(str(tmp_path), tmp_path / "out")
    assert "does not use, such as model.visual." in capsys.readouterr().out
    assert_holds(mlx_lm, tmp_path / "out", theirs, "qwen3_vl_moe")


def test_gemma4_loses_its_vision_tower(mlx_lm, tmp_path, capsys):
    vision = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 8, "head_dim": 8}
    vision |= {"num_attention_heads": 2, "num_key_value_heads": 2, "position_embedding_size": 4}
    config = transformers.Gemma4Config(
        text_config=SIZES | GEMMA | {"pad_token_id": 0}, vision_config=vision
    )
    theirs = randomized(transformers.Gemma4ForConditionalGeneration(config))
    theirs.save_pretrained(tmp_path / "source")
    command(str(tmp_path / "source"), tmp_path / "out")
    assert "does not use, such as model.embed_vision." in capsys.readouterr().out
    assert_holds(mlx_lm, tmp_path / "out", theirs, "gemma4")


@pytest.mark.parametrize("family", ["deepseek_v3", "gemma4_text", "qwen3_next"])
def test_what_mlx_lm_has_changed_is_not_changed_again(family, mlx_lm, tmp_path):
    their_model(family, **dict(CASES)[family]).save_pretrained(tmp_path / "source")
    command(str(tmp_path / "source"), tmp_path / "first")
    model, config = mlx_lm.utils.load_model(tmp_path / "first")
    mlx_lm.utils.save_model(tmp_path / "theirs", model)
    mlx_lm.utils.save_config(config, tmp_path / "theirs" / "config.json")
    command(str(tmp_path / "theirs"), tmp_path / "second", bits=8)
    before, after = tensors_of(tmp_path / "theirs"), tensors_of(tmp_path / "second")
    assert before.keys() == after.keys()
    for name in before:
        if f"{name.rpartition('.')[0]}.scales" not in before:
            np.testing.assert_array_equal(after[name], before[name], strict=True)
    assert np.isfinite(mlx_logits(mlx_lm, tmp_path / "second")).all()


@pytest.mark.parametrize(
    "how",
    [{"bits": bits, "group_size": 32} for bits in (2, 3, 5, 6, 8)]
    + [{"mode": mode} for mode in ("mxfp4", "mxfp8", "nvfp4")],
    ids=str,
)
def test_a_format(how, mlx_lm, tmp_path):
    theirs = their_model("qwen2_moe")
    theirs.save_pretrained(tmp_path / "source")
    command(str(tmp_path / "source"), tmp_path / "out", **how)
    assert_holds(mlx_lm, tmp_path / "out", theirs, "qwen2_moe", **how)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_names_types_and_entries_are_those_of_mlx_lm(dtype, mlx_lm, tmp_path):
    source = tmp_path / "source"
    their_model("qwen3_moe", **WIDE, head_dim=16).to(getattr(torch, dtype)).save_pretrained(source)
    command(str(source), tmp_path / "ours")
    model, config = mlx_lm.utils.load_model(
        source, model_config={"rope_theta": 1e4, "num_experts": 6}
    )
    model, config = mlx_lm.utils.quantize_model(
        model, config, None, None, quant_predicate=lambda path, _: not path.endswith("mlp.gate")
    )
    mlx_lm.utils.save_model(tmp_path / "theirs", model)

    ours, theirs = (
        {name: (t.dtype, t.shape) for name, t in tensors_of(tmp_path / folder).items()}
        for folder in ("ours", "theirs")
    )
    assert ours == theirs
    for key in ("quantization", "quantization_config"):
        assert config_of(tmp_path / "ours")[key] == config[key]


def test_draft_layers_are_left_out(mlx_lm, tmp_path, capsys):
    their_model("glm4_moe", **DEEPSEEK, num_hidden_layers=3).bfloat16().save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(
        json.dumps(config_of(tmp_path) | {"num_hidden_layers": 2})
    )
    command(str(tmp_path), tmp_path / "out")
    assert "such as model.layers.2." in capsys.readouterr().out
    written = tensors_of(tmp_path / "out")
    assert not any(name.startswith("model.layers.2.") for name in written)
    assert written["model.layers.1.mlp.gate.e_score_correction_bias"].dtype == np.float32
    assert np.isfinite(mlx_logits(mlx_lm, tmp_path / "out")).all()


@pytest.mark.parametrize("source", samples.MODELS, ids=lambda folder: folder.name)
def test_an_mlx_source_with_its_tokenizer(source, mlx_lm, tmp_path):
    command(str(source), tmp_path, bits=8, group_size=32)
    before, after = tensors_of(source), tensors_of(tmp_path)
    modules = [name.removesuffix(".scales") for name in before if name.endswith(".scales")]
    assert modules
    for module in modules:
        assert error(weight_of(tmp_path, after, module), weight_of(source, before, module)) < 0.01
    expected = json.loads((source / "expected.json").read_text())
    _, tokenizer = mlx_lm.load(tmp_path)
    prompt = tokenizer.apply_chat_template(expected["messages"], add_generation_prompt=True)
    assert prompt == expected["prompt_ids"]


def test_mxfp4_experts_stay_exactly_as_they_are(tmp_path):
    source = samples.REFERENCE / "models" / "gpt_oss"
    command(str(source), tmp_path, mode="mxfp4")
    module = "model.layers.1.mlp.experts.down_proj"
    before, after = (weight_of(folder, tensors_of(folder), module) for folder in (source, tmp_path))
    np.testing.assert_array_equal(after, before)


@pytest.mark.parametrize("family", ["mixtral", "qwen2_moe"])
def test_tensors_that_older_quantizers_add(family, mlx_lm, tmp_path):
    schemes = pytest.importorskip("schemes")
    source = tmp_path / "source"
    their_model(family, **dict(CASES)[family] | NARROW).save_pretrained(tmp_path / "plain")
    schemes.write_quantized(tmp_path / "plain", source, "gptq")
    command(str(source), tmp_path / "without")

    tensors = schemes.read_tensors(source)
    for name in [name for name in tensors if name.endswith(".scales")]:
        tensors.setdefault(name.replace(".scales", ".bias"), torch.zeros_like(tensors[name][0]))
    schemes.write_tensors(source, tensors | {"model.layers.0.self_attn.kv_scale": torch.ones(())})
    command(str(source), tmp_path / "with")
    logits = [mlx_logits(mlx_lm, tmp_path / name) for name in ("with", "without")]
    np.testing.assert_array_equal(*logits)
    assert Model.load(source).family == family

    tensors[max(name for name in tensors if re.search(r"\.experts\..*bias", name))] += 1
    schemes.write_tensors(source, tensors)
    with pytest.raises(ValueError, match="has learned biases, which its family lacks"):
        command(str(source), tmp_path / "learned")


def test_a_source_in_each_scheme(mlx_lm, tmp_path):
    """Its result is that of the unquantized weights that it stands for."""
    schemes = pytest.importorskip("schemes")
    their_model("qwen3_moe", **WIDE).save_pretrained(tmp_path / "qwen3_moe")
    their_model("gpt_oss", **dict(CASES)["gpt_oss"]).save_pretrained(tmp_path / "gpt_oss")
    for scheme in [*schemes.SCHEMES, "mxfp4"]:
        source = tmp_path / ("gpt_oss" if scheme == "mxfp4" else "qwen3_moe")
        packed, plain = tmp_path / scheme / "packed", tmp_path / scheme / "plain"
        shutil.copytree(source, plain)
        schemes.write_tensors(plain, schemes.write_quantized(source, packed, scheme))
        actual, expected = (folder / "out" for folder in (packed, plain))
        for out in (actual, expected):
            command(str(out.parent), out, bits=8)

        assert config_of(actual) == config_of(expected), scheme
        ours, theirs = tensors_of(actual), tensors_of(expected)
        assert ours.keys() == theirs.keys(), scheme
        for name in ours:
            module = name.rpartition(".")[0]
            if "nvfp4" in scheme and f"{module}.scales" in ours:
                # A global scale leaves a weight's last bit open, and that decides ties.
                weights = weight_of(actual, ours, module), weight_of(expected, theirs, module)
                assert error(*weights) < 2**-8, f"{scheme}: {name}"
            else:
                np.testing.assert_array_equal(ours[name], theirs[name], f"{scheme}: {name}")
        assert error(mlx_logits(mlx_lm, actual)[-1], Model.load(actual).logits(PROMPT)) < 1e-4
