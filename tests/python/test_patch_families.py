"""`patch` and `SwitchGLU.load` on every family that is on transformers' experts interface."""

import copy
import dataclasses
import importlib
import re
from pathlib import Path

import pytest

import switchglu
import tiny_models as tiny
from switchglu import _core
from tiny_models import transformers
from with_torch import torch

pytestmark = pytest.mark.filterwarnings("error:switchglu")

FAMILIES = {
    path.parent.name: f"transformers.models.{path.parent.name}.{path.stem}"
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py"))
    if "\n@use_experts_implementation" in path.read_text()
}
DECLINED = {
    "ergo": "has_post_expert_norm set",
    "inkling2": "its activation, Inkling2Experts._apply_gate, is not",
    "inkling2_loop": "its activation, Inkling2LoopExperts._apply_gate, is not",
    "muse_spark": "has_post_expert_norm set",
}
NO_EXPERTS = "there are no experts under any prefix"
REFUSED = {
    "ergo": f"post_expert_norm.weight is not part of|normalize their outputs|{NO_EXPERTS}",
    "inkling2": f"soft-cap their gate and up|{NO_EXPERTS}",
    "inkling2_loop": f"soft-cap their gate and up|{NO_EXPERTS}",
    "muse_spark": "post_expert_norm.weight is not part of",
}
REFUSED_AS_PUBLISHED = REFUSED | {"aria": NO_EXPERTS}
# The most that a setting may be. The first pattern that its name matches counts.
MAXIMUMS = {
    r"first_k_dense|num_dense_layers|nextn|mtp_layers|moe_layer_start|size_per_layer_input": 0,
    r"(n|num|topk)_groups?$|num_expert_groups|(n|num)_shared_experts": 1,
    r"per_tok$|top_k_experts|moe_topk|moe_k$|heads$": 2,
    r"^num_(hidden_)?layers$|(experts|expert_num)$": 4,
    r"vocab_size": 128,
    r"hidden_size$|intermediate_size|lora_rank|_dim$|ffn": 64,
}
# These have no default, or one that does not fit the small sizes.
SETTINGS = {
    "deepseek_ocr2": {"mlp_layer_types": ["sparse"] * 4, "num_experts_per_tok": 2},
    "deepseek_v2": tiny.ROUTED,
    "diffusion_gemma": {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64},
    "dots1": tiny.DEEPSEEK | {"n_shared_experts": 1},
    "ernie4_5_vl_moe": {
        "moe_intermediate_size": [64, 32],
        "rope_parameters": {"rope_type": "default", "mrope_section": [6, 6, 4]},
    },
    "gemma4": tiny.GEMMA | {"num_hidden_layers": 2},
    "glm4v_moe": {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3]}},
    "hunyuan_v1_moe": {"head_dim": 32, "num_experts": 4, "moe_topk": 2},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "qwen4_exp": {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 64}
    | {"indexer_budget": 8, "indexer_compress_ratio": 2},
    "step3p7": {"sliding_window": 8},
}


def model_of(family):
    """The family's text model, without a head."""
    module = importlib.import_module(FAMILIES[family])
    kinds = [
        kind
        for name, kind in vars(module).items()
        if re.fullmatch(r"(?!.*PreTrained).*Model", name)
        and kind.__module__ == module.__name__
        and hasattr(getattr(kind, "config_class", None), "vocab_size")
    ]
    kind = min(kinds, key=lambda kind: ("Text" not in kind.__name__, len(kind.__name__)))
    settings = {}
    for field in dataclasses.fields(kind.config_class):
        if field.name.endswith("token_id") and field.default is not None:
            settings[field.name] = 0
        elif type(field.default) is int:
            maximums = (n for pattern, n in MAXIMUMS.items() if re.search(pattern, field.name))
            settings[field.name] = min(field.default, next(maximums, field.default))
    torch.manual_seed(0)
    model = kind(kind.config_class(**settings | copy.deepcopy(SETTINGS.get(family, {})))).eval()
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    return model


def experts_of(model):
    return [module for module in model.modules() if hasattr(module, "is_concatenated")]


def arguments_for(model):
    """The tokens are large enough to reach any clamp."""
    x = 16 * torch.randn(9, model.config.hidden_size)
    return x, torch.rand(9, 4).argsort()[:, :2], torch.rand(9, 2)


def saved(model, folder):
    model.save_pretrained(folder)
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_a_family_keeps_its_results_and_files_or_is_declined(family, device, tmp_path):
    model = model_of(family).to(device)
    if family in DECLINED:
        with pytest.warns(UserWarning, match=DECLINED[family]):
            assert switchglu.patch(model) == 0
        return
    experts = experts_of(model)
    arguments = [argument.to(device) for argument in arguments_for(model)]

    def results():
        return model(tiny.PROMPT.to(device), use_cache=False)[0], experts[-1](*arguments)

    expected, files = results(), saved(model, tmp_path / "before")
    assert switchglu.patch(model) == len(experts)
    for ours, theirs in zip(results(), expected, strict=True):
        tiny.assert_close(ours, theirs)
    assert saved(model, tmp_path / "after") == files


@pytest.mark.parametrize("as_published", [True, False])
@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_a_family_s_layer_loads_right_or_is_refused(family, as_published, tmp_path):
    model = model_of(family)
    model.save_pretrained(tmp_path, save_original_format=as_published)

    def load_last():
        return switchglu.SwitchGLU.load(tmp_path, _core.Checkpoint(bytes(tmp_path)).layers()[-1])

    if reason := (REFUSED_AS_PUBLISHED if as_published else REFUSED).get(family):
        with pytest.raises(ValueError, match=reason):
            load_last()
        return
    arguments = arguments_for(model)
    tiny.assert_close(load_last()(*arguments), experts_of(model)[-1](*arguments))


@pytest.mark.skipif("step3p7" not in FAMILIES, reason="needs a newer transformers")
def test_a_clamp_after_the_activation_is_declined():
    experts = experts_of(model_of("step3p7"))[0]
    assert switchglu.can_fuse(experts)
    experts.limit = 2.0
    assert "clamps the gate after the activation" in switchglu.can_fuse(experts).reason
