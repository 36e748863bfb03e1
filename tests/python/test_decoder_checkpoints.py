"""The families of decoder_models.py, as the converter, MLX and other quantizers write them."""

import copy
import json
import re
import shutil
import tracemalloc

import numpy as np
import pytest
from typer.testing import CliRunner

import decoder_models
import switchglu
from decoder_models import FAMILIES, error, logits_of
from switchglu import Model, dequantize, from_pretrained, quantize
from switchglu.cli import app
from switchglu.cli.quantize import quantize as command
from test_convert_command import config_of, tensors_of
from test_decoder_families import OLD_MINIMAX, ROPE, TABLE, edited, shards_of
from with_torch import torch

schemes = pytest.importorskip("schemes")

each_family = pytest.mark.parametrize("family", FAMILIES)
IN_MLX_LM = [family for family in FAMILIES if "qwen4" not in family]
PROMPT = decoder_models.PROMPT[:12]
MLX_TABLE = "language_model.model.layers.0.ple.ple_embedding.ngram_embedding"
UNQUANTIZED = r"visual|vision|conv1d|router|\.gate\.|shared_expert_gate"


def build(family, **changes):
    """Two layers have every kind of part."""
    own = {"gemma4": {"layer_types": ["sliding_attention", "full_attention"]}}
    ngrams = {"ple_layer_ids": [1]} if "qwen4" in family else {}
    return decoder_models.build(family, num_hidden_layers=2, **own.get(family, ngrams) | changes)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Returns a copy of a family's model, its published folder, and that folder's conversion."""
    made = {}

    def get(family):
        if family not in made:
            model, folder = build(family), tmp_path_factory.mktemp(family)
            model.save_pretrained(folder / "source")
            command(str(folder / "source"), folder / "out")
            made[family] = model, folder / "source", folder / "out"
        return copy.deepcopy(made[family][0]), *made[family][1:]

    return get


def rounded(model, kept=UNQUANTIZED):
    """Gives the model the values that the default format should leave it with."""
    is_tied = model.lm_head.weight is model.get_input_embeddings().weight
    for name, tensor in model.named_parameters():
        if tensor.ndim > 1 and not re.search(kept, name):
            is_fine = "hyper_connection" in name or (is_tied and "embed_tokens" in name)
            how = {"bits": 8 if is_fine else 4, "group_size": 32 if tensor.shape[-1] % 64 else 64}
            tensor.data.copy_(dequantize(*quantize(tensor.data, **how), **how))
    return model


def assert_loads_as(folder, expected):
    assert error(Model.load(folder).logits(PROMPT), expected[-1]) < 1e-4
    assert error(logits_of(from_pretrained(folder), PROMPT), expected) < 1e-4


def mlx_logits(model):
    import mlx.core as mx

    return np.array(model(mx.array([PROMPT]))[0])


@each_family
def test_a_conversion_has_the_rounded_weights(family, saved):
    theirs, _, out = saved(family)
    unrounded, expected = logits_of(theirs, PROMPT), logits_of(rounded(theirs), PROMPT)
    assert error(unrounded, expected) > 1e-2
    assert_loads_as(out, expected)
    if family in IN_MLX_LM:
        model, _ = pytest.importorskip("mlx_lm").utils.load_model(out)
        assert error(mlx_logits(model), expected) < 1e-4


@each_family
def test_quantizing_while_loading_leaves_only_the_ngram_table(family, saved):
    theirs, source, out = saved(family)
    ours = Model.load(source, bits=4)
    expected = logits_of(rounded(theirs, f"{UNQUANTIZED}|ngram_embedding"), PROMPT)
    assert error(ours.logits(PROMPT), expected[-1]) < 1e-4
    assert ours.weight_bytes == Model.load(out).weight_bytes


YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "partial_rotary_factor": 0.5}
YARN |= {"original_max_position_embeddings": 2048}


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3_5_moe", {"tie_word_embeddings": True, "rope_parameters": YARN}),
        ("qwen4_exp", {"ple_embed_dim": 16 * 160, "split_ngram_parts": 7}),
        ("qwen4_exp", {"ple_layer_ids": None, "tie_word_embeddings": True}),
        ("minimax_m2", {"rope_parameters": {"rope_type": "default", "rope_theta": 5e6}}),
    ],
)
def test_a_text_model_under_the_names_that_it_has_in_memory(family, changes, tmp_path):
    theirs = build(family, text_only=True, **changes)
    theirs.save_pretrained(tmp_path, save_original_format=False)
    command(str(tmp_path), tmp_path / "out")
    expected = logits_of(rounded(theirs), PROMPT)
    assert_loads_as(tmp_path / "out", expected)
    if family in IN_MLX_LM:
        model, _ = pytest.importorskip("mlx_lm").utils.load_model(tmp_path / "out")
        assert error(mlx_logits(model), expected) < 1e-4


@pytest.mark.parametrize("family", IN_MLX_LM)
def test_mlx_lms_own_conversion(family, saved, tmp_path):
    """mlx-lm reads only the older spellings of config.json, which our conversion has."""
    utils = pytest.importorskip("mlx_lm").utils
    theirs, source, out = saved(family)
    config = {key: value for key, value in config_of(out).items() if "quantization" not in key}
    shutil.copytree(source, tmp_path / "source")
    if family == "qwen3_5_moe":  # It is published with fused experts, and mlx-lm takes only those.
        schemes.write_tensors(tmp_path / "source", theirs.state_dict())
    (tmp_path / "source" / "config.json").write_text(json.dumps(config))
    model, config = utils.quantize_model(*utils.load_model(tmp_path / "source"), 64, 4)
    utils.save_model(tmp_path / "mlx", model)
    utils.save_config(config, tmp_path / "mlx" / "config.json")
    assert_loads_as(tmp_path / "mlx", mlx_logits(model))
    command(str(tmp_path / "mlx"), tmp_path / "again", bits=8)
    before, after = tensors_of(tmp_path / "mlx"), tensors_of(tmp_path / "again")
    for name in filter(re.compile("norm|conv1d|correction_bias").search, before):
        np.testing.assert_array_equal(after[name], before[name], name, strict=True)


@pytest.mark.parametrize(
    ("family", "settings"),
    [("qwen3_5_moe", {"rope_theta": 1e4}), ("minimax_m2", OLD_MINIMAX)],
)
def test_mlx_lm_gets_the_rope_of_an_older_config(family, settings, saved, tmp_path):
    theirs, source, _ = saved(family)
    command(str(edited(source, tmp_path, ROPE, **settings)), tmp_path / "out")
    model, _ = pytest.importorskip("mlx_lm").utils.load_model(tmp_path / "out")
    expected = logits_of(rounded(theirs), PROMPT)
    assert error(mlx_logits(model), expected) < 1e-4
    assert_loads_as(tmp_path / "out", expected)


@pytest.mark.parametrize("family", ["qwen3_next", "qwen3_5_moe", "qwen4_exp"])
def test_a_draft_head_with_experts_is_left_out(family, saved, tmp_path):
    def add_draft(tensors):
        layer = 0 if family == "qwen3_next" else 1
        for name in [name for name in tensors if f".layers.{layer}." in name]:
            tensors[f"mtp.layers.0.{name.partition(f'.layers.{layer}.')[2]}"] = tensors[name]

    theirs, source, out = saved(family)
    assert_loads_as(edited(source, tmp_path, tensors=add_draft), logits_of(theirs, PROMPT))
    command(str(tmp_path), tmp_path / "out")
    assert tensors_of(tmp_path / "out").keys() == tensors_of(out).keys()


def with_norms_shifted(out, folder, shift, **settings):
    def change(tensors):
        for name in tensors:
            if "norm" in name and "linear_attn" not in name:
                tensors[name] = tensors[name] + np.float32(shift)

    return edited(out, folder, ["preshifted_norm_weights"], change, **settings)


@pytest.mark.parametrize("shift", [0, 1])
def test_qwen4s_norms_in_mlxs_layout_may_include_their_one(shift, saved, tmp_path):
    theirs, _, out = saved("qwen4_exp")
    expected = logits_of(rounded(theirs), PROMPT)
    folder = with_norms_shifted(out, tmp_path / "shifted", shift)
    assert_loads_as(folder, expected)
    command(str(folder), tmp_path / "again")
    name = "language_model.model.hyper_connection_mixer.hc_norm.weight"
    assert error(tensors_of(tmp_path / "again")[name], tensors_of(out)[name]) < 1e-5
    assert config_of(tmp_path / "again")["text_config"]["preshifted_norm_weights"] is False


def test_norms_that_fit_neither_convention_need_a_setting(saved, tmp_path):
    out = saved("qwen4_exp")[2]
    with pytest.raises(ValueError, match=r"a mean of 0\.70.* set preshifted_norm_weights"):
        Model.load(with_norms_shifted(out, tmp_path / "unclear", 0.7))
    with_one, without = (
        Model.load(with_norms_shifted(out, tmp_path / str(n), n, preshifted_norm_weights=n > 1))
        for n in (1.7, 0.7)
    )
    assert error(with_one.logits(PROMPT), without.logits(PROMPT)) < 1e-4


def test_the_converter_never_holds_the_ngram_table(saved, tmp_path, monkeypatch):
    monkeypatch.setattr("switchglu.convert.conversion._CHUNK", 1 << 14)
    _, source, out = saved("qwen4_exp")
    large = np.tile(np.linspace(-1, 1, 64, dtype=np.float32), (1 << 16, 1))

    def as_one_large_tensor(tensors):
        rows = np.concatenate([tensors.pop(name) for name in sorted(shards_of(tensors))])
        tensors[f"{TABLE}.ngram_embedding.weight"] = np.concatenate([rows, large[len(rows) :]])

    settings = {"split_ngram_parts": 1, "make_ngram_vocab_size_divisible_by": len(large)}
    edited(source, tmp_path, tensors=as_one_large_tensor, **settings)
    tracemalloc.start()
    command(str(tmp_path), tmp_path / "out")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 0 < peak < large.nbytes / 2
    assert len(tensors_of(tmp_path / "out")[f"{MLX_TABLE}.shards.0.scales"]) == len(large)
    np.testing.assert_array_equal(*(Model.load(f).logits(PROMPT) for f in (tmp_path / "out", out)))


LAYER = "model.language_model.layers.0"


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        (f"{TABLE}.ngram_embedding.shard_3.weight", None, r"in 3 parts, but its head"),
        (f"{TABLE}.layer_multipliers", None, "has no .*layer_multipliers"),
        (f"{TABLE}.layer_multipliers", np.ones(3, np.float32), "is float32: expected int64"),
        (f"{TABLE}.ngram_heads_offsets", np.zeros(3, np.int64), "has 3 values, but config.json"),
        (f"{LAYER}.linear_attn.dt_bias", None, "has no .*dt_bias"),
        (f"{LAYER}.ple.norm_key.weight", np.ones(8, np.float32), r"has shape \[8\].* \[512\]"),
        (f"{LAYER}.input_layernorm.weight", np.ones(128, np.float32), "has no place"),
    ],
)
def test_the_converter_refuses_a_broken_source(name, value, words, saved, tmp_path):
    def change(tensors):
        tensors.pop(name, None)
        tensors.update({} if value is None else {name: value})

    with pytest.raises(ValueError, match=words):
        command(str(edited(saved("qwen4_exp")[1], tmp_path, tensors=change)), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_the_converter_takes_no_real_layer_for_a_draft(saved, tmp_path):
    source = edited(saved("glm4_moe")[1], tmp_path, num_hidden_layers=1, num_nextn_predict_layers=0)
    with pytest.raises(ValueError, match=r"layers\.1\..* has no place"):
        command(str(source), tmp_path / "out")


def nvfp4_table(table):
    tensors, meant = schemes.nvfp4(table)
    factor = {"weight_scale_2": tensors.pop("weight_scale_2")}
    return {suffix: tensors[suffix] for suffix in ("weight", "weight_scale")}, factor, meant


def fp8_table(table):
    tensors, meant = schemes.tensor_fp8(table)
    return {"weight": tensors["weight"]}, {"weight_scale": tensors["weight_scale"]}, meant


def mlx_table(**how):
    def write(table):
        parts = quantize(table, **how)
        return (
            dict(zip(("weight", "scales", "biases"), parts, strict=False)),
            {},
            dequantize(*parts, **how),
        )

    return write


TABLES = {"nvfp4": nvfp4_table, "fp8": fp8_table, "mxfp4": mlx_table(mode="mxfp4")}
TABLES["affine"] = mlx_table(bits=3, group_size=32)


@pytest.mark.parametrize("is_sharded", [True, False])
@pytest.mark.parametrize("form", TABLES)
def test_a_quantized_ngram_table(form, is_sharded, saved, tmp_path):
    theirs, source, _ = saved("qwen4_exp")
    unrounded, table = logits_of(theirs, PROMPT), theirs.get_submodule(TABLE).ngram_embedding.weight
    by_row, shared, meant = TABLES[form](table.data)
    table.data.copy_(meant)
    tensors = schemes.read_tensors(source)
    for name in shards_of(tensors):
        del tensors[name]
    stored = dict(shared)
    for suffix, tensor in by_row.items():
        shards = {f"shard_{n}.{suffix}": rows for n, rows in enumerate(tensor.chunk(4))}
        stored |= shards if is_sharded else {suffix: tensor}
    shutil.copy(source / "config.json", tmp_path)
    schemes.write_tensors(
        tmp_path, tensors | {f"{TABLE}.ngram_embedding.{key}": t for key, t in stored.items()}
    )
    expected = logits_of(theirs, PROMPT)
    assert error(unrounded, expected) > 1e-3
    assert_loads_as(tmp_path, expected)


def with_experts_apart(tensors):
    """As quantizers save the experts that are published fused."""
    for name in [name for name in tensors if name.endswith("experts.gate_up_proj")]:
        experts = name.removesuffix(".gate_up_proj")
        stacks = (*tensors.pop(name).chunk(2, 1), tensors.pop(f"{experts}.down_proj"))
        for projection, stack in zip(("gate", "up", "down"), stacks, strict=True):
            tensors |= {f"{experts}.{n}.{projection}_proj.weight": m for n, m in enumerate(stack)}
    return tensors


# Quantizers leave the towers, and the delta-net's gates, which have too few rows to pack.
LARGE = r"(?!.*(visual|vision)).*\.(\w+_proj|w[123]|in_proj_(qkv|z|qkvz))\.weight"
OTHERS = ("awq", "gptq-act-order", "pack-quantized", "fp8", "nvfp4-modelopt", "nvfp4-compressed")


def with_large_matrices(scheme):
    """schemes.py goes by names that end in `_proj`, which the delta-net's do not."""

    def write(tensors, folder):
        chosen = filter(re.compile(LARGE).fullmatch, tensors)
        disguised = {name.replace(".weight", ".x_proj.weight"): tensors[name] for name in chosen}
        results = schemes.VARIANTS[scheme](disguised, folder)
        return [{name.replace(".x_proj.", "."): t for name, t in r.items()} for r in results]

    return write


@pytest.mark.parametrize("scheme", OTHERS)
@each_family
def test_another_quantizers_checkpoint(family, scheme, saved, tmp_path):
    theirs, source, _ = saved(family)
    plain, packed = shutil.copytree(source, tmp_path / "plain"), tmp_path / "packed"
    schemes.write_tensors(plain, with_experts_apart(schemes.read_tensors(source)))
    unrounded = Model.load(plain).logits(PROMPT)
    assert error(unrounded, logits_of(theirs, PROMPT)[-1]) < 1e-4
    schemes.write_tensors(
        plain, schemes.write_quantized(plain, packed, with_large_matrices(scheme))
    )
    expected = Model.load(plain).logits(PROMPT)
    assert error(unrounded, expected) > 1e-3
    assert error(Model.load(packed).logits(PROMPT), expected) < 1e-4
    if scheme == "awq":
        assert error(logits_of(from_pretrained(packed), PROMPT)[-1], expected) < 1e-4
        for folder in (plain, packed):
            command(str(folder), folder / "out")
        np.testing.assert_array_equal(
            *(Model.load(f / "out").logits(PROMPT) for f in (plain, packed))
        )


@each_family
def test_inspect_finds_the_experts_and_no_refusal(family, saved):
    for folder, mode in zip(saved(family)[1:], ("none", "affine"), strict=True):
        report = json.loads(CliRunner().invoke(app, ["inspect", str(folder), "--json"]).stdout)
        assert report["decoder_refusal"] is None
        assert len(report["layers"]) == (1 if family in ("qwen3_next", "glm4_moe") else 2)
        for layer in report["layers"]:
            assert (layer["down"]["mode"], layer["plans"][0]["top_k"]) == (mode, 2)
            assert layer["activation"] == ("geglu" if family == "gemma4" else "swiglu")


@each_family
def test_from_pretrained_and_patch_on_the_published_model(family, saved):
    theirs, source, _ = saved(family)
    expected = logits_of(theirs, PROMPT)
    assert error(logits_of(from_pretrained(source), PROMPT), expected) < 1e-4
    assert switchglu.patch(theirs) == (1 if family in ("qwen3_next", "glm4_moe") else 2)
    assert error(logits_of(theirs, PROMPT), expected) < 1e-4


def test_from_pretrained_leaves_the_ngram_table_in_its_file(saved, tmp_path):
    theirs, source, _ = saved("qwen4_exp")
    ours, expected = from_pretrained(source), logits_of(theirs, PROMPT)
    assert ours.get_submodule(TABLE).ngram_embedding.weight.numel() == 0
    ids = torch.tensor([PROMPT])
    assert torch.equal(
        *(m.generate(ids, max_new_tokens=4, do_sample=False) for m in (ours, theirs))
    )

    ours.save_pretrained(tmp_path)
    for same in (type(theirs).from_pretrained(tmp_path), copy.deepcopy(ours)):
        assert error(logits_of(same, PROMPT), expected) < 1e-4
    theirs.get_submodule(TABLE).ngram_embedding.weight.data.neg_()
    ours.load_state_dict(theirs.state_dict())
    assert error(logits_of(ours, PROMPT), logits_of(theirs, PROMPT)) < 1e-4
    assert error(logits_of(ours, PROMPT), expected) > 1e-2
    with pytest.raises(ValueError, match=r"has \d+ rows: config.json gives"):
        from_pretrained(edited(source, tmp_path / "other", ngram_vocab_size_base=301))
