"""Experts without a gate, which compute down(relu(up(x))^2)."""

import copy
import json
import pickle

import numpy as np
import pytest

import engines
import oracle
import samples
import schemes
import switchglu
import tiny_models as tiny
from samples import PREFIX, without
from switchglu import SwitchGLU
from switchglu.cli.quantize import quantize as command
from switchglu.cli.terminal import format_projections
from with_torch import to_array, to_tensor, torch

modules = pytest.importorskip("switchglu.torch")

RELU2 = {"activation": "relu2"}
GATED = samples.layer()
UNGATED = without(GATED, "gate_proj")


@pytest.mark.parametrize("fused", ["1", "0"])
@pytest.mark.parametrize("scheme", [None, *schemes.SCHEMES, *schemes.IRREGULAR])
def test_each_scheme_loads_updates_and_pickles(scheme, fused, device, monkeypatch):
    monkeypatch.setenv("SWITCHGLU_FUSED", fused)
    old, config, old_meant = engines.quantized(scheme)
    new, _, new_meant = engines.quantized(scheme, seed=1)
    old, new = (engines.on(device, without(each, "gate_proj")) for each in (old, new))
    if scheme not in schemes.IRREGULAR:
        new = engines.stacked(new)
    keywords = {"quantization_config": config, "device": device}
    assert SwitchGLU.supports(4, engines.HIDDEN, 128, **keywords, **RELU2)
    layer = modules.SwitchGLU.from_weights(old, engines.PREFIX, **keywords, **RELU2)
    assert layer.plan(5, 2).path == ("fused" if fused == "1" else "gather_qmm")
    engines.assert_computes(engines.run(layer), old_meant, **RELU2)
    layer.update(new, engines.PREFIX, **keywords)
    engines.assert_computes(engines.run(pickle.loads(pickle.dumps(layer))), new_meant, **RELU2)


def test_up_is_held_once(device):
    gated = modules.SwitchGLU.from_weights(GATED, PREFIX, device=device)
    layer = modules.SwitchGLU.from_weights(UNGATED, PREFIX, device=device, **RELU2)
    assert layer.weight_bytes < 0.7 * gated.weight_bytes
    assert layer.state_dict().keys() == without(gated.state_dict(), "gate_proj").keys()


def test_relu_is_exact_at_any_scale(device):
    identity = np.eye(64, dtype=np.float32)[None]
    weights = {"up_proj.weight": identity, "down_proj.weight": identity}
    layer = SwitchGLU.from_weights(weights, "", device=device, **RELU2)
    x = np.outer(2.0 ** np.arange(-40, 41, 10), np.arange(-32, 32)).astype(np.float32)
    y = layer(to_tensor(x, device), np.zeros((len(x), 1), int))
    np.testing.assert_array_equal(to_array(y)[:, 0], np.maximum(x, 0) ** 2)


@pytest.mark.parametrize("shared_width", [64, 96], ids=["fused", "separate"])
def test_a_block_with_a_shared_expert(shared_width, device):
    weights = without(without(samples.block(shared_width), "gate_proj"), "shared_expert_gate")
    rule, x = switchglu.RoutingRule(2), samples.inputs()[0]
    block = modules.MoeBlock.from_weights(weights, samples.BLOCK, rule, device=device, **RELU2)
    routes = map(to_array, block.route(to_tensor(x, device)))
    expected = oracle.switch_glu(weights, PREFIX, x, *routes, **RELU2)
    stacks, first = {name: t[None] for name, t in weights.items()}, np.zeros((len(x), 1), int)
    expected += oracle.switch_glu(stacks, f"{samples.BLOCK}.shared_expert", x, first, **RELU2)[:, 0]
    for each in (block, pickle.loads(pickle.dumps(block))):
        oracle.assert_close(to_array(each(to_tensor(x, device))), expected)


def test_config_json_gives_the_activation(tmp_path):
    samples.write_model(tmp_path, UNGATED, mlp_hidden_act="relu2")
    samples.assert_computes(SwitchGLU.load(tmp_path, PREFIX), UNGATED, **RELU2)
    described = switchglu._core.Checkpoint(bytes(tmp_path)).spec(PREFIX).describe()
    assert [*format_projections(described)] == ["up, down"]


def test_the_converter_refuses_them(tmp_path):
    tiny.model_of("qwen3_moe").save_pretrained(source := tmp_path / "source")
    command(str(source), tmp_path / "gated")
    schemes.write_tensors(source, without(schemes.read_tensors(source), "gate_proj"))
    config = source / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"hidden_act": "relu2"}))
    with pytest.raises(ValueError, match="has no gate"):
        command(str(source), tmp_path / "ungated")


def plain_stacks(first, rows):
    shapes = {first: (2, rows, 32), "down_proj": (2, 32, 64)}
    return {f"{PREFIX}.{name}": np.ones(shape, np.float32) for name, shape in shapes.items()}


@pytest.mark.parametrize(
    ("weights", "right", "wrong", "message"),
    [
        (GATED, "swiglu", "relu2", r"gate_proj\.\w+ belongs to a gate"),
        (UNGATED, "relu2", "swiglu", "gate_proj.weight is missing"),
        (plain_stacks("gate_up_proj", 128), "swiglu", "relu2", "gate_up_proj belongs to a gate"),
        (plain_stacks("up_proj", 64), "relu2", "geglu", "up_proj has no gate beside it"),
    ],
)
def test_the_activation_must_suit_the_tensors(weights, right, wrong, message):
    assert SwitchGLU.from_weights(weights, PREFIX, activation=right).intermediate_size == 64
    with pytest.raises(ValueError, match=message):
        SwitchGLU.from_weights(weights, PREFIX, activation=wrong)


@pytest.fixture(params=[None, 64], ids=["plain", "latent"])
def nemotron(request):
    return tiny.build("nemotron_h", **tiny.NEMOTRON, moe_latent_size=request.param)


def test_patch(nemotron, device):
    theirs = nemotron.to(device)
    ours = copy.deepcopy(theirs)
    assert switchglu.patch(ours) == tiny.LAYERS
    tiny.assert_same_model(ours, theirs)
    assert switchglu.patch(ours, bits=4) == tiny.LAYERS
    for experts in tiny.experts_of(theirs):
        for matrix in (*experts.up_proj.data, *experts.down_proj.data):
            matrix.copy_(tiny.rounded(matrix, bits=4))
    tiny.assert_same_model(ours, theirs)


def test_patch_declines_another_activation(nemotron):
    experts = tiny.experts_of(nemotron)[0]
    assert switchglu.can_fuse(experts)
    experts.act_fn = torch.nn.SiLU()
    assert "SiLU, is not one that switchglu knows" in switchglu.can_fuse(experts).reason


@pytest.mark.parametrize("as_published", [True, False])
def test_from_pretrained(nemotron, as_published, device, tmp_path):
    nemotron.save_pretrained(tmp_path, save_original_format=as_published)
    tiny.assert_same_model(switchglu.from_pretrained(tmp_path, device=device), nemotron.to(device))


@pytest.mark.parametrize("scheme", ["awq", "nvfp4-modelopt"])
def test_from_pretrained_quantized(nemotron, scheme, device, tmp_path):
    nemotron.save_pretrained(plain := tmp_path / "plain")
    schemes.write_tensors(plain, schemes.write_quantized(plain, tmp_path / "ours", scheme))
    theirs = type(nemotron).from_pretrained(plain).to(device)
    ours = switchglu.from_pretrained(tmp_path / "ours", device=device)
    tiny.assert_same_model(ours, theirs)
    assert "up_proj.scales" in tiny.layers_of(ours)[0]._unpack()
