"""Every way to save a patched transformers model is whole, or fails before it touches a file."""

import copy
import subprocess
import sys

import pytest

import switchglu
import tiny_models as tiny
from tiny_models import LAYERS, logits, transformers
from with_torch import torch

safetensors = pytest.importorskip("safetensors.torch")

pytestmark = pytest.mark.filterwarnings("error:switchglu")

PARTS = {
    "model": lambda model: model,
    "base model": lambda model: model.model,
    "layer": lambda model: model.model.layers[1],
    "experts": lambda model: tiny.experts_of(model)[0],
}
FORMATS = [{}, {"bits": 4}, {"mode": "nvfp4"}, {"mode": "fp8"}]


def patched(model, **form):
    assert switchglu.patch(model, **form) == LAYERS
    return model


def other_model(family):
    """It differs from `tiny.model_of` only in its experts."""
    model = tiny.model_of(family)
    for experts in tiny.experts_of(model):
        for weight in experts.parameters():
            weight.data.neg_()
    return model


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("form", FORMATS, ids=str)
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_a_state_dict_goes_from_one_patched_model_to_another(family, form, device):
    source = patched(tiny.model_of(family).to(device), **form)
    target = patched(other_model(family).to(device), **form)
    assert not torch.equal(logits(target), logits(source))
    assert target.load_state_dict(source.state_dict()) == ([], [])
    assert torch.equal(logits(target), logits(source))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_unquantized_experts_keep_transformers_own_state_dict(family, dtype, device):
    expected = tiny.model_of(family).to(dtype).state_dict()
    model = patched(other_model(family).to(device, dtype))
    model.load_state_dict(expected)
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0, check_device=False)


def test_quantized_experts_have_a_checkpoints_names_and_fit_no_other_model():
    model, prefix = patched(tiny.model_of("qwen3_moe"), bits=4), "model.layers.1.mlp.experts"
    state = model.state_dict()
    layer = tiny.Layer.from_weights(state, prefix)
    arguments = torch.ones(1, 128), torch.tensor([[1, 2]])
    assert torch.equal(layer(*arguments), tiny.layers_of(model)[1](*arguments))
    for other in (tiny.model_of("qwen3_moe"), patched(tiny.model_of("qwen3_moe"))):
        missing, unexpected = other.load_state_dict(state, strict=False)
        assert f"{prefix}.gate_up_proj" in missing
        assert f"{prefix}.up_proj.scales" in unexpected
    with pytest.raises(RuntimeError, match=f"size mismatch for {prefix}.down_proj"):
        patched(tiny.model_of("qwen3_moe"), bits=8).load_state_dict(state)


@pytest.mark.parametrize(
    ("family", "part"),
    [*((family, "model") for family in tiny.FAMILIES), *(("mixtral", part) for part in PARTS)],
)
def test_save_pretrained_writes_what_it_did_before_patching(family, part, tmp_path):
    model = tiny.model_of(family)
    model.save_pretrained(tmp_path / "before")
    assert switchglu.patch(PARTS[part](model))
    model.save_pretrained(tmp_path / "after")
    assert files_of(tmp_path / "after") == files_of(tmp_path / "before")


def test_a_save_leaves_the_model_as_it_was_even_if_it_fails(device, tmp_path):
    model = patched(tiny.model_of("qwen3_vl_moe").to(device))
    keys, size = model.state_dict().keys(), model.num_parameters()
    model.save_pretrained(tmp_path)
    with pytest.raises(NotADirectoryError):
        model.save_pretrained(tmp_path / "config.json" / "below")
    assert (model.state_dict().keys(), model.num_parameters()) == (keys, size)
    tiny.assert_same_model(model, type(model).from_pretrained(tmp_path).to(device))


def test_a_model_is_saved_over_the_folder_that_it_came_from(tmp_path):
    tiny.model_of("mixtral").save_pretrained(tmp_path)
    before = files_of(tmp_path)["model.safetensors"]
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert switchglu.patch(model.model.layers[0]) == 1
    model.save_pretrained(tmp_path)
    assert files_of(tmp_path)["model.safetensors"] == before


@pytest.mark.parametrize("part", PARTS)
def test_quantized_experts_are_refused_before_a_file_is_touched(part, tmp_path):
    model = tiny.model_of("qwen3_moe")
    model.save_pretrained(tmp_path)
    before = files_of(tmp_path)
    assert switchglu.patch(PARTS[part](model), bits=4)
    for owner in (model, model.model, copy.deepcopy(model)):
        for folder in (tmp_path, tmp_path / "new"):
            with pytest.raises(ValueError, match=r"mlp\.experts is quantized .* not serializable"):
                owner.save_pretrained(folder)
    assert files_of(tmp_path) == before


def test_push_to_hub_is_refused_before_it_creates_a_repository(monkeypatch):
    def create_repo(*_, **__):
        raise InterruptedError

    monkeypatch.setattr(pytest.importorskip("huggingface_hub").HfApi, "create_repo", create_repo)
    with pytest.raises(InterruptedError):
        patched(tiny.model_of("qwen3_moe")).push_to_hub("owner/name")
    with pytest.raises(ValueError, match="not serializable"):
        patched(tiny.model_of("qwen3_moe"), bits=4).push_to_hub("owner/name")


@pytest.mark.parametrize("form", FORMATS[:2], ids=str)
@pytest.mark.parametrize("library", ["safetensors", "accelerate"])
def test_save_model_is_whole(library, form, tmp_path):
    source, file = patched(tiny.model_of("granitemoe"), **form), tmp_path / "model.safetensors"
    if library == "safetensors":
        safetensors.save_model(source, file)
    else:
        pytest.importorskip("accelerate").Accelerator(cpu=True).save_model(source, tmp_path)
    target = patched(other_model("granitemoe"), **form)
    safetensors.load_model(target, file)
    assert torch.equal(logits(target), logits(source))


def test_a_new_process_runs_a_pickled_model_and_refuses_to_save_it(tmp_path):
    model = patched(tiny.model_of("mixtral"), bits=4)
    torch.save((model, tiny.PROMPT, logits(model)), tmp_path / "model.pt")
    program = """
import torch
model, prompt, expected = torch.load("model.pt", weights_only=False)
print(torch.equal(model(prompt).logits, expected))
model.save_pretrained("out")
"""
    result = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.stdout == "True\n", result.stderr
    assert "not serializable" in result.stderr


@pytest.mark.parametrize("form", FORMATS[:2], ids=str)
def test_a_pickled_model_is_whole(form, device, tmp_path):
    model = patched(tiny.model_of("gpt_oss").to(device), **form)
    torch.save(model, tmp_path / "model.pt")
    twin = torch.load(tmp_path / "model.pt", weights_only=False)
    assert torch.equal(logits(twin), logits(model))
    other = patched(other_model("gpt_oss").to(device), **form)
    twin.load_state_dict(other.state_dict())
    assert torch.equal(logits(twin), logits(other))


def test_weights_that_a_call_would_ignore_are_refused():
    model, ids = patched(tiny.model_of("qwen3_moe")), torch.tensor([[1, 2]])
    torch.func.functional_call(model, dict(model.named_parameters()), ids)
    with pytest.raises(ValueError, match="use load_state_dict"):
        torch.func.functional_call(model, other_model("qwen3_moe").state_dict(), ids)
