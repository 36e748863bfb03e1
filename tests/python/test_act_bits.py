"""`act_bits` reaches the experts from every way to load them."""

import copy

import numpy as np
import pytest

import samples
import switchglu
from samples import BLOCK, HIDDEN, PREFIX
from switchglu import Model, MoeBlock, RoutingRule, SwitchGLU

TOKENS = 64


def quantizes(layer):
    return "act_bits=8 quantizes" in layer.plan(TOKENS, 2).reason


@pytest.fixture(autouse=True)
def _on_avx2(monkeypatch):
    monkeypatch.setenv("SWITCHGLU_ISA", "avx2")
    if "avx2" not in SwitchGLU.from_weights(samples.layer(), PREFIX).plan(TOKENS, 2).kernel:
        pytest.skip("the 8-bit kernels need AVX2")


def assert_near_but_other(quantized, exact):
    assert 1e-4 < np.linalg.norm(quantized - exact) / np.linalg.norm(exact) < 0.03


def test_a_layer_quantizes_only_when_asked():
    assert quantizes(SwitchGLU.from_weights(samples.layer(), PREFIX, act_bits=8))
    assert not quantizes(SwitchGLU.from_weights(samples.layer(), PREFIX))


@pytest.mark.parametrize("bits", [0, 4, 16])
def test_other_widths_are_refused(bits):
    with pytest.raises(ValueError, match=f"act_bits is {bits}"):
        SwitchGLU.from_weights(samples.layer(), PREFIX, act_bits=bits)


def test_a_block():
    x = np.random.default_rng(0).standard_normal((TOKENS, HIDDEN), np.float32)
    blocks = (
        MoeBlock.from_weights(samples.block(), BLOCK, RoutingRule(2), act_bits=bits)
        for bits in (8, None)
    )
    assert_near_but_other(*(block(x) for block in blocks))


def test_a_model():
    path, prompt = samples.DATA / "models/gpt_oss", list(range(1, TOKENS))
    assert_near_but_other(*(Model.load(path, act_bits=bits).logits(prompt) for bits in (8, None)))


def test_a_module_keeps_the_setting():
    modules = pytest.importorskip("switchglu.torch")
    module = modules.SwitchGLU.from_weights(samples.layer(), PREFIX, act_bits=8)
    module.load_state_dict(module.state_dict())
    assert quantizes(module)
    assert quantizes(copy.deepcopy(module))


def test_from_pretrained():
    tiny = pytest.importorskip("tiny_models")
    for bits in (8, None):
        model = switchglu.from_pretrained(samples.DATA / "models/gpt_oss", act_bits=bits)
        model.load_state_dict(model.state_dict())
        assert [quantizes(layer) for layer in tiny.layers_of(model)] == [bits == 8] * 2
    with pytest.raises(ValueError, match="act_bits is 4"):
        switchglu.from_pretrained("absent", act_bits=4)


@pytest.mark.parametrize(
    "calls",
    [[{"bits": 4, "act_bits": 8}], [{"bits": 4}, {"act_bits": 8}], [{"act_bits": 8}, {"bits": 4}]],
    ids=["at once", "after the weights", "before the weights"],
)
def test_patch(calls):
    tiny = pytest.importorskip("tiny_models")
    model, exact = tiny.build("qwen3_moe"), tiny.build("qwen3_moe")
    switchglu.patch(exact, bits=4)
    assert [switchglu.patch(model, **call) for call in calls] == [tiny.LAYERS] * len(calls)
    assert switchglu.patch(model, bits=4, act_bits=8) == 0
    assert all(map(quantizes, tiny.layers_of(model)))
    assert not any(map(quantizes, tiny.layers_of(exact)))
    theirs = exact.state_dict()
    assert all(tensor.equal(theirs[name]) for name, tensor in model.state_dict().items())
    for function in (switchglu.patch, switchglu.can_fuse):
        with pytest.raises(ValueError, match="act_bits is 4"):
            function(model, act_bits=4)


def test_patch_in_mlx():
    mx = pytest.importorskip("mlx.core")
    with mx.stream(mx.cpu):
        module = pytest.importorskip("mlx_lm.models.switch_layers").SwitchGLU(HIDDEN, 64, 4)
        assert switchglu.patch(module, bits=4) == 1
        assert not quantizes(module._pack())
        assert [switchglu.patch(module, act_bits=8) for _ in range(2)] == [1, 0]
        assert quantizes(module._pack())


@pytest.mark.parametrize("zero_point", [2, 8, 13])
def test_the_error_does_not_depend_on_the_zero_points(zero_point):
    random, weights = np.random.default_rng(0), samples.layer()
    for module in (samples.GATE, samples.UP, samples.DOWN):
        shape = weights.pop(f"{module}.biases").shape
        rows = weights[f"{module}.weight"].shape
        codes = random.integers(zero_point - 1, zero_point + 2, (*rows, 8), np.uint8)
        words = codes[..., ::2] | codes[..., 1::2] << 4
        weights[f"{module}.weight"] = words.view(np.uint32).reshape(rows)
        weights[f"{module}.scales"] = np.full(shape, 0.1, np.float16)
        weights[f"{module}.zero_points"] = np.full(shape, zero_point, np.uint8)
    x = random.standard_normal((TOKENS, HIDDEN), np.float32)
    ids = random.integers(samples.EXPERTS, size=(TOKENS, 2))
    layers = (SwitchGLU.from_weights(weights, PREFIX, act_bits=bits) for bits in (8, None))
    assert_near_but_other(*(layer(x, ids) for layer in layers))
