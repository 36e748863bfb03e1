"""`switchglu quantize` on a config.json that leaves settings to its family's defaults."""

import copy
import json

import pytest

from switchglu import Model
from switchglu.cli.quantize import quantize as command
from switchglu.convert import Conversion, resolve_format
from switchglu.convert.config import FAMILIES
from test_convert_command import config_of
from test_convert_families import CASES, NARROW, PROMPT, WIDE, assert_holds, their_model
from test_families import KEY_HEADS, error, heads, round_weights, saved_with, their_logits
from with_torch import torch

transformers = pytest.importorskip("transformers")
mlx_lm = pytest.importorskip("mlx_lm")

DEFAULTS = {name: json.loads(family.defaults) for name, family in FAMILIES.items()}


@pytest.mark.parametrize("family", DEFAULTS)
def test_the_defaults_are_those_of_transformers(family):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"needs a transformers that has {family}")
    saved = transformers.AutoConfig.for_model(family).get_text_config().to_dict()
    if family == "qwen4_exp":  # Its indexer has no defaults, and gets qwen4_moe's.
        saved |= {key: value for key, value in DEFAULTS["qwen4_moe"].items() if "indexer" in key}
    saved.setdefault("num_experts", saved.get("num_local_experts"))
    rope = saved["rope_parameters"]
    if "gemma" in family:
        rope = rope["sliding_attention"]
    saved |= {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    assert {key: saved[key] for key in DEFAULTS[family]} == DEFAULTS[family]


def shapes_in_transformers(settings):
    """None if transformers cannot build that model."""
    try:
        config = transformers.AutoConfig.for_model(**copy.deepcopy(settings))
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config)
    except Exception:
        return None
    shapes = {name: tensor.shape for name, tensor in model.named_parameters()}
    top_k = getattr(config, "top_k_experts", None) or config.num_experts_per_tok
    experts = [shape[0] for name, shape in shapes.items() if name.endswith("experts.down_proj")]
    return shapes if top_k and all(top_k <= count for count in experts) else None


@pytest.mark.parametrize(("family", "settings"), CASES, ids=[family for family, _ in CASES])
def test_any_one_setting_can_be_left_out(family, settings, tmp_path):
    """The command accepts just the configs with which transformers builds the same tensors."""
    their_model(family, **settings).save_pretrained(tmp_path)
    whole = config_of(tmp_path)
    expected, wrong = shapes_in_transformers(whole), []
    for key in DEFAULTS[family].keys() - {"num_hidden_layers"}:
        synonyms = EXPERTS if key in EXPERTS else [key]
        config = {name: value for name, value in whole.items() if name not in synonyms}
        (tmp_path / "config.json").write_text(json.dumps(config))
        try:
            is_accepted = bool(Conversion(tmp_path, resolve_format(32, 4, "affine")))
        except ValueError:
            is_accepted = False
        if is_accepted != (shapes_in_transformers(config) == expected):
            wrong.append((key, is_accepted))
    assert not wrong


# All that changes the function without changing a shape.
UNSTATED = [
    *("rms_norm_eps", "rope_parameters", "rope_theta", "partial_rotary_factor", "sliding_window"),
    *("max_position_embeddings", "norm_topk_prob", "routed_scaling_factor", "topk_method"),
    *("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling"),
    *("layer_types", "final_logit_softcapping", "hidden_act", "num_experts_per_tok"),
]
EXPERTS = dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 16)


@pytest.mark.parametrize("family", sorted(dict(CASES).keys() - {"gpt_oss"}))
def test_the_result_computes_what_transformers_does(family, tmp_path):
    """gpt-oss has its own test, because mlx-lm ignores the `truncate` of its default YaRN."""
    # DeepSeek-V2 has no default top-k, and Qwen3-Next's layers decide on its tensors.
    kept = {"deepseek_v2": "num_experts_per_tok", "qwen3_next": "layer_types"}.get(family)
    without = [key for key in UNSTATED if key != kept]
    saved_with(tmp_path, their_model(family, **dict(CASES)[family] | EXPERTS), without=without)
    command(str(tmp_path), tmp_path / "out")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_holds(mlx_lm, tmp_path / "out", theirs, family)


def test_gpt_oss_gets_its_yarn(tmp_path):
    saved_with(tmp_path, their_model("gpt_oss", **NARROW), without=UNSTATED)
    command(str(tmp_path), tmp_path / "out")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    expected = their_logits(round_weights(theirs, "gpt_oss"), PROMPT)[-1]
    assert error(Model.load(tmp_path / "out").logits(PROMPT), expected) < 1e-4


@pytest.mark.parametrize(("family", "key_heads"), [("mixtral", 8), ("qwen3_moe", 4), ("olmoe", 16)])
def test_without_the_number_of_key_heads(family, key_heads, tmp_path):
    theirs = their_model(family, **NARROW | WIDE | heads(16, key_heads))
    saved_with(tmp_path, theirs, without=[KEY_HEADS])
    command(str(tmp_path), tmp_path / "out")
    assert_holds(mlx_lm, tmp_path / "out", theirs, family)


def test_a_default_that_contradicts_the_tensors_is_refused(tmp_path):
    saved_with(tmp_path, their_model("mixtral", **NARROW), without=[KEY_HEADS])
    with pytest.raises(ValueError, match=f"k_proj.weight has shape .* gives {KEY_HEADS}"):
        command(str(tmp_path), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_default_top_k_above_the_experts_is_refused(tmp_path):
    theirs = their_model("qwen3_moe", **WIDE)
    saved_with(tmp_path, theirs, without=["num_experts_per_tok"])
    with pytest.raises(ValueError, match="num_experts_per_tok is 8: expected at most 6"):
        command(str(tmp_path), tmp_path / "out")
