"""`patch` and `can_fuse` on transformers' models."""

import copy
import functools
import gc
import os
import re
import subprocess
import sys
import warnings
import weakref
from pathlib import Path

import pytest

import switchglu
import tiny_models as tiny
from tiny_models import LAYERS, experts_of, layers_of, logits, transformers
from with_torch import torch

pytestmark = pytest.mark.filterwarnings("error:switchglu")
LFM2 = tiny.QWEN | {"num_dense_layers": 0, "layer_types": ["conv", "full_attention"]}


@pytest.fixture
def model():
    return tiny.model_of("qwen3_moe")


@pytest.fixture
def patched(model):
    assert switchglu.patch(model, bits=4) == LAYERS
    return model


@pytest.fixture(scope="module")
def reference():
    return tiny.with_rounded_experts(tiny.model_of("qwen3_moe"))


def test_importing_the_package_imports_no_host():
    code = "import sys, switchglu; print({'torch', 'transformers', 'mlx'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_each_family_matches_the_same_weights_unpatched(family, device, capfd, monkeypatch):
    model = tiny.model_of(family).to(device)
    theirs = tiny.with_rounded_experts(model)
    assert switchglu.can_fuse(model, bits=4)
    assert not torch.allclose(logits(model), logits(theirs), atol=1e-3)
    assert switchglu.patch(model, bits=4) == LAYERS
    tiny.assert_same_model(model, theirs)
    monkeypatch.setenv("SWITCHGLU_TRACE", "1")
    logits(model)
    assert capfd.readouterr().err.count("path=fused") == LAYERS


@pytest.mark.parametrize("family", [*tiny.FAMILIES, "lfm2_moe"])
def test_without_a_format_each_family_keeps_its_results(family, device):
    model = tiny.build(family, **LFM2) if family == "lfm2_moe" else tiny.model_of(family)
    theirs = copy.deepcopy(model.to(device))
    assert switchglu.can_fuse(model)
    assert switchglu.patch(model) == LAYERS
    tiny.assert_same_model(model, theirs)


@pytest.mark.parametrize(
    "form",
    [
        {"mode": "affine"},
        {"group_size": 32},
        {"bits": 8, "group_size": 32},
        {"bits": 3},
        *({"mode": m} for m in ("mxfp4", "mxfp8", "nvfp4", "fp8")),
    ],
    ids=str,
)
def test_the_format_is_the_one_asked_for(model, form):
    theirs = tiny.with_rounded_experts(model, **form)
    switchglu.patch(model, **form)
    tiny.assert_close(logits(model), logits(theirs))


def alone(family, **changes):
    """A module without its model, and a call's arguments, large enough to reach any clamp."""
    experts = experts_of(tiny.build(family, **changes))[0]
    return experts, (8 * torch.randn(9, 128), torch.randint(4, (9, 2)), torch.rand(9, 2))


@pytest.mark.parametrize(
    ("family", "changes", "activation"),
    [
        ("gpt_oss", {}, "clipped_swiglu"),
        ("deepseek_v4", {"n_routed_experts": 4, "moe_intermediate_size": 64}, "clamped_swiglu"),
        ("mixtral", {"hidden_act": "swish"}, "swiglu"),
        *(
            ("mixtral", {"hidden_act": name}, "geglu")
            for name in ("gelu_new", "gelu_fast", "gelu_accurate", "gelu_python_tanh")
        ),
    ],
)
@torch.no_grad()
def test_each_activation_on_a_module_by_itself(family, changes, activation):
    experts, arguments = alone(family, **changes)
    experts.alpha, experts.limit = 1.3, 4.0
    theirs = tiny.with_rounded_experts(torch.nn.ModuleDict({"mlp": as_mlp(experts)})).mlp.experts
    assert switchglu.patch(experts, bits=4) == 1
    assert layers_of(experts)[0].activation == activation
    tiny.assert_close(experts(*arguments), theirs(*arguments))


def as_mlp(experts):
    return torch.nn.ModuleDict({"experts": experts})


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@torch.no_grad()
def test_16_bit_weights(dtype, device):
    experts, (x, ids, scores) = alone("qwen3_moe")
    experts.to(device, dtype)
    theirs = copy.deepcopy(experts).float()
    for name, weight in experts.named_parameters():
        theirs.get_parameter(name).copy_(tiny.rounded(weight))
    x, ids, scores = x.to(device, dtype), ids.to(device), scores.to(device)
    switchglu.patch(experts, bits=4)
    y = experts(x, ids, scores)
    assert y.dtype == dtype
    tiny.assert_close(y, theirs(x.float(), ids, scores))


def test_a_second_call_changes_nothing(patched):
    layers = layers_of(patched)
    assert switchglu.patch(patched, bits=8) == 0
    assert layers_of(patched) == layers
    assert switchglu.can_fuse(patched)
    assert switchglu.can_fuse(patched).reason == "it is already patched"


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_a_later_call_with_a_format_quantizes(family, device):
    model, theirs = (tiny.model_of(family).to(device) for _ in range(2))
    switchglu.patch(theirs, bits=4)
    assert [switchglu.patch(model), switchglu.patch(model)] == [LAYERS, 0]
    assert "not whole groups of 128" in switchglu.can_fuse(model, group_size=128).reason
    assert switchglu.patch(model, bits=4) == LAYERS
    assert torch.equal(logits(model), logits(theirs))
    assert model.load_state_dict(theirs.state_dict()) == ([], [])


def test_two_bits_are_not_silent(model):
    with pytest.warns(UserWarning, match="2 bits change"):
        assert switchglu.patch(model, bits=2) == LAYERS


def test_each_modules_weights_are_freed_before_the_next_is_built(model, monkeypatch):
    weights = [weakref.ref(weight) for m in experts_of(model) for weight in m.parameters()]
    alive, build = [], tiny.Layer.from_weights

    def counting(*arguments, **keywords):
        alive.append(sum(weight() is not None for weight in weights))
        return build(*arguments, **keywords)

    monkeypatch.setattr(tiny.Layer, "from_weights", counting)
    before = model.get_memory_footprint()
    gc.disable()
    try:
        switchglu.patch(model, bits=4)
        assert alive == [4, 2]
        assert not any(weight() is not None for weight in weights)
    finally:
        gc.enable()
    packed = sum(layer.weight_bytes for layer in layers_of(model))
    assert model.get_memory_footprint() == before - LAYERS * 4 * 3 * 128 * 64 * 4 + packed


def resident_bytes_of(path):
    mappings = Path("/proc/self/smaps").read_text()
    sizes = re.findall(rf"{re.escape(str(path))}\n.*?^Rss: +(\d+)", mappings, re.M | re.S)
    return 1024 * sum(map(int, sizes))


def test_weights_in_a_mapped_file_are_no_longer_resident(tmp_path):
    tiny.build("gpt_oss", num_local_experts=256).save_pretrained(tmp_path)
    with (tmp_path / "model.safetensors").open("rb") as file:
        os.fsync(file)  # The kernel keeps pages that it is still writing.
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    size = sum(weight.clone().nbytes for m in experts_of(model) for weight in m.parameters())
    assert resident_bytes_of(tmp_path / "model.safetensors") >= size
    switchglu.patch(model)
    assert resident_bytes_of(tmp_path / "model.safetensors") < size / 4


def subclass(experts, **members):
    experts.__class__ = type("Mine", (type(experts),), members)


def wrapped_forward(experts):
    stock = type(experts).forward
    subclass(experts, forward=functools.wraps(stock)(lambda *arguments: 2 * stock(*arguments)))


def registered_forward(experts):
    interface = transformers.integrations.moe.ExpertsInterface
    interface.register("halving", lambda _, x, *__: x / 2)
    experts.config = copy.copy(experts.config)
    experts.config._experts_implementation = "halving"


def altered_activation(experts):
    experts.act_fn = transformers.activations.ACT2FN["gelu_pytorch_tanh"]
    experts.act_fn.act = torch.nn.functional.gelu


def parametrized(experts):
    torch.nn.utils.parametrize.register_parametrization(experts, "down_proj", torch.nn.Tanh())


CHANGES = [
    (lambda m: subclass(m, forward=lambda _, x, *__: x), "forward is overridden"),
    (lambda m: subclass(m, __call__=lambda _, x, *__: x), "forward is overridden"),
    (lambda m: setattr(m, "forward", lambda x, *_: x), "forward is overridden"),
    (lambda m: setattr(m.act_fn, "forward", torch.tanh), "forward is overridden"),
    (wrapped_forward, "forward is overridden"),
    (registered_forward, "implementation 'halving'"),
    (lambda m: subclass(m, _apply_gate=lambda _, x: x[:, 64:]), "its activation, "),
    (lambda m: setattr(m, "act_fn", torch.nn.GELU()), "activation.GELU, is not one"),
    (altered_activation, "does not give the values of geglu"),
    (lambda m: m.register_forward_hook(lambda _, __, y: 2 * y), "it has hooks"),
    (lambda m: m.register_forward_pre_hook(lambda *_: None), "it has hooks"),
    (lambda m: m.act_fn.register_forward_hook(lambda _, __, y: 2 * y), "its act_fn has hooks"),
    (lambda m: setattr(m, "has_something_new", True), "has_something_new set"),
    (lambda m: m.register_buffer("scale", torch.ones(1)), "it holds .*'scale'"),
    (parametrized, "it holds .*original"),
]


@pytest.mark.parametrize(("change", "reason"), CHANGES, ids=[reason for _, reason in CHANGES])
def test_a_changed_module_is_left_as_it_was(model, reference, change, reason):
    first, second = experts_of(model)
    assert switchglu.can_fuse(first)
    change(first)
    theirs = copy.deepcopy(model)
    experts_of(theirs)[1].load_state_dict(experts_of(reference)[1].state_dict())

    verdict = switchglu.can_fuse(first)
    assert not verdict
    assert re.search(reason, verdict.reason)
    with pytest.warns(UserWarning, match=f"left 1 of 2 .*layers.0.mlp.experts: .*{reason}"):
        assert switchglu.patch(model, bits=4) == 1
    assert (len(layers_of(first)), len(layers_of(second))) == (0, 1)
    tiny.assert_close(logits(model), logits(theirs))


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: tiny.model_of("mixtral").double(), "torch.float64"),
        (lambda: tiny.model_of("mixtral").to("meta"), "is on meta"),
        (lambda: tiny.build("mixtral", hidden_act="gelu"), "GELUActivation"),
        (
            lambda: tiny.build("mixtral", num_local_experts=33, num_experts_per_tok=33),
            "top_k is 33",
        ),
        (lambda: tiny.build("llama4_text", intermediate_size_mlp=64), "experts interface"),
        (lambda: tiny.build("llama"), "LlamaForCausalLM has no experts module"),
    ],
)
def test_a_warning_says_why_nothing_was_eligible(make, reason):
    model = make()
    assert reason in switchglu.can_fuse(model).reason
    with pytest.warns(UserWarning, match=reason):
        assert switchglu.patch(model) == 0
    assert not layers_of(model)


def test_can_fuse_takes_the_format():
    model = tiny.build("mixtral", intermediate_size=96)
    assert switchglu.can_fuse(model)
    assert switchglu.can_fuse(model, group_size=32)
    assert (
        "96 weights, which are not whole groups of 64" in switchglu.can_fuse(model, bits=4).reason
    )
    with pytest.warns(UserWarning, match="not whole groups of 64"):
        assert switchglu.patch(model, bits=4) == 0


def test_a_format_that_would_wreck_the_experts_is_refused(model):
    """These weights are below the smallest scale that E8M0 has."""
    experts_of(model)[0].down_proj.data *= 1e-39
    with pytest.raises(ValueError, match=r"0\.mlp\.experts: down_proj would have an error"):
        switchglu.patch(model, mode="mxfp4")
    assert not layers_of(model)
    assert switchglu.patch(experts_of(model)[1], mode="mxfp4") == 1


@pytest.mark.parametrize("deviation", [0.002, 0.1, 30])
@torch.no_grad()
def test_nvfp4_holds_weights_of_any_magnitude(deviation):
    experts, (x, ids, scores) = alone("mixtral")
    experts.down_proj.normal_(0, deviation)
    expected = experts(x, ids, scores)
    switchglu.patch(experts, mode="nvfp4")
    assert (experts(x, ids, scores) - expected).norm() < 0.2 * expected.norm()


def test_a_subclass_that_changes_nothing_is_eligible(model):
    subclass(experts_of(model)[0])
    assert switchglu.patch(model) == LAYERS


def test_tied_experts_are_copied_only_to_be_quantized(model):
    first, second = experts_of(model)
    second.down_proj = first.down_proj
    with pytest.warns(UserWarning, match=r"left 2 of 2 .*tied to those of model\.layers\.1"):
        assert switchglu.patch(model) == 0
    assert switchglu.patch(model, bits=8) == LAYERS


def test_a_parent_that_may_read_the_weights_keeps_them(model):
    mlp = model.model.layers[0].mlp
    mlp.forward = lambda x: x @ mlp.experts.down_proj[0] @ mlp.experts.down_proj[1].T
    with pytest.warns(UserWarning, match="around it may read its weights"):
        assert switchglu.patch(model) == 1
    assert logits(model).isfinite().all()


def test_accelerates_placement_is_kept_and_its_offloading_declined(model, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    theirs = copy.deepcopy(model)
    experts_of(theirs)[0].load_state_dict(
        experts_of(tiny.with_rounded_experts(model))[0].state_dict()
    )
    places = {f"model.{part}": "cpu" for part in ("embed_tokens", "layers.0", "norm", "rotary_emb")}
    places |= {"model.layers.1": "disk", "lm_head": "cpu"}
    accelerate.dispatch_model(model, places, main_device="cpu", offload_dir=tmp_path)
    hook = experts_of(model)[0]._hf_hook
    with pytest.warns(UserWarning, match="layers.1.mlp.experts: .*offloads"):
        assert switchglu.patch(model, bits=4) == 1
    assert experts_of(model)[0]._hf_hook is hook
    tiny.assert_close(logits(model), logits(theirs))


def test_a_failure_midway_leaves_a_model_that_works(model, reference):
    second = experts_of(model)[1]
    second.load_state_dict(experts_of(reference)[1].state_dict())
    kept = second.down_proj[3, 0, 0].item()
    second.down_proj.data[3, 0, 0] = torch.nan
    with pytest.raises(
        ValueError, match=r"cannot patch model.layers.1.mlp.experts: .*(NaN|finite)"
    ):
        switchglu.patch(model, bits=4)
    second.down_proj.data[3, 0, 0] = kept
    assert len(layers_of(model)) == 1
    tiny.assert_close(logits(model), logits(reference))
    assert switchglu.patch(model) == 1


@pytest.mark.parametrize("function", [switchglu.patch, switchglu.can_fuse])
def test_bad_arguments(model, function):
    with pytest.raises(ValueError, match="is a tuple: expected a module"):
        function((model, "tokenizer"))
    with pytest.raises(ValueError, match="no 7-bit form"):
        function(model, bits=7)
    with pytest.raises(ValueError, match="int4"):
        function(model, mode="int4")
    assert not layers_of(model)


def test_the_unfused_path_warns_once(patched, reference, monkeypatch):
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        logits(patched)
        assert not heard
        monkeypatch.setenv("SWITCHGLU_FUSED_MAX_DFF", "32")
        tiny.assert_same_model(patched, reference)
    (message,) = (str(w.message) for w in heard if "switchglu" in str(w.message))
    assert "unfused path: the intermediate size 64" in message


def test_a_gradient_is_refused_not_dropped(patched):
    loss = patched(tiny.PROMPT, labels=tiny.PROMPT).loss
    with pytest.raises(RuntimeError, match="no backward pass"):
        loss.backward()


def test_copies_casts_and_other_implementations_leave_the_layer(patched, reference):
    twin = copy.deepcopy(patched).to("cpu").eval()
    twin.set_experts_implementation("batched_mm")
    twin.init_weights()
    tiny.assert_same_model(twin, reference)
    assert logits(twin.bfloat16()).dtype == torch.bfloat16
    assert torch.equal(layers_of(twin)[0].packed, layers_of(patched)[0].packed)


def test_a_move_is_refused_before_anything_has_moved(patched, reference):
    for part in (patched, patched.model, layers_of(patched)[0]):
        with pytest.raises(ValueError, match="cannot move to meta"):
            part.to("meta")
    tiny.assert_same_model(patched, reference)


def test_inference_mode_and_autocast(model, reference):
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        assert switchglu.patch(model, bits=4) == LAYERS
        assert logits(model).dtype == torch.bfloat16
    tiny.assert_same_model(model, reference)


@pytest.mark.usefixtures("patched")
def test_the_implementations_name_is_not_enough():
    model = tiny.model_of("mixtral")
    model.set_experts_implementation("switchglu")
    with pytest.raises(ValueError, match=r"needs switchglu\.patch"):
        logits(model)
    assert switchglu.patch(model) == LAYERS
    assert logits(model).isfinite().all()


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_it_compiles_to_one_graph_with_the_operator(family, device):
    model = tiny.model_of(family).to(device)
    switchglu.patch(model)
    backend, operators = tiny.counting_backend()
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    tiny.assert_close(logits(compiled), logits(model))
    assert operators == [LAYERS]


def test_generate_compiles_its_steps(model, reference, device):
    switchglu.patch(model.to(device), bits=4)
    assert tiny.compiled_greedy(model) == tiny.greedy(reference)


def test_generate_replays_cuda_graphs(model, reference, gpu):
    switchglu.patch(model.to(gpu), bits=4)
    torch.compiler.reset()
    for _ in range(2):
        assert tiny.greedy(model, cache_implementation="static") == tiny.greedy(reference)
