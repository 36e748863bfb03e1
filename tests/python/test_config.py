"""config.json, and a single file's metadata."""

import json
import re

import numpy as np
import pytest

import samples
from samples import DOWN, GATE, HIDDEN, PREFIX, WIDTH, assert_computes, write_file, write_model
from switchglu import SwitchGLU

RIGHT = {"group_size": 32, "bits": 4}
WRONG = {"group_size": 64, "bits": 4}


@pytest.fixture
def load(tmp_path, weights):
    def load(config, weights=weights, **options):
        return SwitchGLU.load(write_model(tmp_path, weights, **config), PREFIX, **options)

    return load


@pytest.mark.parametrize(
    "place",
    [
        lambda entry: {"quantization": entry},
        lambda entry: {"quantization": None, "quantization_config": entry},
        lambda entry: {"text_config": {"quantization_config": entry}},
        lambda entry: {"quantization": RIGHT | {DOWN: entry}},
        lambda entry: {"quantization": entry | {DOWN: True, GATE: None}},
    ],
)
def test_declared_format_is_read_and_keywords_override_it(load, weights, place):
    assert_computes(load(place(RIGHT)), weights)
    with pytest.raises(ValueError, match="groups of 32: expected the declared 64"):
        load(place(WRONG))
    assert_computes(load(place(WRONG), group_size=32), weights)


def test_override_without_a_mode_is_affine(load):
    weights = samples.layer(mode="mxfp4") | samples.projection(DOWN, HIDDEN, WIDTH)
    defaults = RIGHT | {"mode": "mxfp4"}
    assert_computes(load({"quantization": defaults | {DOWN: RIGHT}}, weights), weights)
    with pytest.raises(ValueError, match=f"{DOWN}.scales is bfloat16 in mode mxfp4"):
        load({"quantization": defaults}, weights)


def test_module_without_scales_is_unquantized(load, weights):
    mixed = samples.without(weights, DOWN) | samples.projection(DOWN, HIDDEN, WIDTH, mode="none")
    assert_computes(load({"quantization": RIGHT}, mixed), mixed)
    assert_computes(load({"quantization": RIGHT | {DOWN: False}}, mixed), mixed)
    with pytest.raises(ValueError, match=f"{DOWN}.weight is declared unquantized"):
        load({"quantization": RIGHT | {DOWN: False}})


def test_unstacked_experts_take_the_stacked_name_s_override(load, weights):
    overrides = dict.fromkeys((GATE, samples.UP, DOWN), RIGHT)
    assert_computes(load({"quantization": WRONG | overrides}, samples.unstacked(weights)), weights)


def test_unstacked_experts_may_not_end_early(load, weights):
    assert load({"num_experts": 4}, samples.unstacked(weights)).num_experts == 4
    with pytest.raises(ValueError, match="says that there are 5"):
        load({"num_experts": 5}, samples.unstacked(weights))


@pytest.mark.parametrize("method", ["bitsandbytes", "hqq", "aqlm"])
def test_other_methods_are_refused_by_name(load, method):
    entry = RIGHT | {"quant_method": method}
    with pytest.raises(ValueError, match=f'quant_method is "{method}"'):
        load({"quantization_config": entry})
    # mlx-lm keeps the original's entry beside its own when it converts a checkpoint.
    assert load({"quantization_config": entry, "quantization": RIGHT}).num_experts == 4


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({}, {"activation": "swiglu"}),
        ({"hidden_act": "silu", "swiglu_limit": None}, {"activation": "swiglu"}),
        ({"expert_swiglu_limit_list": [0, 4]}, {"activation": "swiglu"}),
        ({"text_config": {"hidden_activation": "gelu_pytorch_tanh"}}, {"activation": "geglu"}),
        ({"hidden_act": "gelu", "hidden_activation": "gelu_new"}, {"activation": "geglu"}),
        ({"model_type": "gemma4"}, {"activation": "geglu"}),
        ({"model_type": "gpt_oss", "hidden_act": "silu"}, {"activation": "clipped_swiglu"}),
        ({"model_type": "deepseek_v4"}, {"activation": "clamped_swiglu"}),
        (
            {"model_type": "deepseek_v4", "hidden_act": "silu", "swiglu_limit": 0.5},
            {"activation": "clamped_swiglu", "swiglu_limit": 0.5},
        ),
        (
            {"model_type": "gpt_oss", "swiglu_limit": 0.5, "swiglu_alpha": 1},
            {"activation": "clipped_swiglu", "swiglu_limit": 0.5, "swiglu_alpha": 1},
        ),
    ],
)
def test_activation(load, weights, config, expected):
    assert_computes(load(config), weights, **expected)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"hidden_act": "gelu"}, 'hidden_act is "gelu"'),
        ({"text_config": {"hidden_act": "relu"}}, 'text_config.hidden_act is "relu"'),
        ({"hidden_act": "silu", "swiglu_limit": 10}, "swiglu_limit is 10"),
        (
            {"model_type": "bailing_hybrid", "expert_swiglu_limit_list": [4, 0]},
            "expert_swiglu_limit_list.0 is 4",
        ),
        ({"llm_config": {"moe_activation_clamp": 3}}, "moe_activation_clamp is 3"),
        ({"hidden_act": "silu", "mlp_hidden_act": "relu"}, 'mlp_hidden_act is "relu"'),
        ({"model_type": "inkling2"}, "soft-cap their gate and up"),
        ({"model_type": "deepseek_v4", "swiglu_limit": 0}, "swiglu_limit is 0"),
        ({"model_type": "gpt_oss", "swiglu_limit": np.nan}, 'swiglu_limit is "NaN"'),
        ({"model_type": "gpt_oss", "swiglu_limit": -7}, "swiglu_limit is -7"),
    ],
)
def test_inexact_activation_is_refused_unless_overridden(load, config, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        load(config)
    assert load(config, activation="swiglu").activation == "swiglu"


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"group_size": 32.5}, "quantization.group_size is 32.5: expected a whole number"),
        ({"bits": "4"}, 'quantization.bits is "4"'),
        ({"mode": 4}, "quantization.mode is 4: expected a string"),
        ([], "quantization is []: expected an object"),
    ],
)
def test_wrong_value_names_its_key(load, entry, message):
    with pytest.raises(ValueError, match=re.escape(f"config.json: {message}")):
        load({"quantization": entry})


def test_config_as_people_save_it(tmp_path, weights):
    config = {
        "unused": [np.nan, np.inf, -np.inf, 'a "NaN" [' * 100 + "\\"],
        "quantization": {"group_size": 32.0, "bits": 4e0, "mode": None},
        "hidden_act": "gelu_new",
    }
    text = json.dumps(config, indent=2).replace("\n", "\r\n")
    path = write_model(tmp_path, weights) / "config.json"
    path.write_bytes(text.encode("utf-8-sig"))
    assert_computes(SwitchGLU.load(tmp_path, PREFIX), weights, activation="geglu")

    path.write_bytes(text.encode("utf-16"))
    with pytest.raises(ValueError, match="save it as UTF-8"):
        SwitchGLU.load(tmp_path, PREFIX)


def test_lone_file_prefers_its_metadata_to_the_config_beside_it(tmp_path, weights):
    path = write_model(tmp_path, weights, hidden_act="gelu_new") / "model.safetensors"
    assert SwitchGLU.load(path, PREFIX).activation == "geglu"

    metadata = {"activation": "clipped_swiglu", "alpha": "2", "limit": "0.5", "group_size": "32"}
    layer = SwitchGLU.load(write_file(path, weights, metadata), PREFIX, swiglu_alpha=3)
    assert (layer.activation, layer.swiglu_alpha, layer.swiglu_limit) == ("clipped_swiglu", 3, 0.5)

    with pytest.raises(ValueError, match="expected the declared 64"):
        SwitchGLU.load(write_file(path, weights, metadata | {"group_size": "64"}), PREFIX)
    with pytest.raises(ValueError, match='limit is "seven": expected a number'):
        SwitchGLU.load(write_file(path, weights, metadata | {"limit": "seven"}), PREFIX)
