"""`update` writes new weights where the old ones were, or else changes nothing."""

import copy

import numpy as np
import pytest

import samples
import schemes
import switchglu
from engines import HIDDEN, PREFIX, assert_computes, fused, on, quantized, run, stacked
from with_torch import to_array, to_tensor, torch

modules = pytest.importorskip("switchglu.torch")

PACKAGES = pytest.mark.parametrize("package", [switchglu, modules], ids=["plain", "module"])


def in_an_engine(scheme, seed, device):
    tensors, config, meant = quantized(scheme, seed=seed)
    tensors = tensors if scheme in schemes.IRREGULAR else stacked(fused(tensors))
    return on(device, tensors), {"quantization_config": config}, meant


@PACKAGES
@pytest.mark.parametrize("scheme", [None, *schemes.SCHEMES, *schemes.IRREGULAR])
def test_a_layer_computes_with_the_new_weights(package, scheme, device):
    old, keywords, _ = in_an_engine(scheme, 0, device)
    new, _, meant = in_an_engine(scheme, 1, device)
    settings = {"activation": "clipped_swiglu", "swiglu_alpha": 0.5, "swiglu_limit": 0.75}
    layer = package.SwitchGLU.from_weights(old, PREFIX, device=device, **keywords, **settings)
    layer.update(new, PREFIX, **keywords)
    assert_computes(run(layer), meant, **settings)


@PACKAGES
@pytest.mark.parametrize("tokens", [1, 16, 300])
@pytest.mark.parametrize("scheme", ["awq", "fp8", "nvfp4-modelopt", "gptq-act-order"])
def test_a_cuda_graph_replays_with_the_new_weights(package, scheme, tokens, gpu):
    old, keywords, _ = in_an_engine(scheme, 0, gpu)
    new, _, _ = in_an_engine(scheme, 1, gpu)
    layer = package.SwitchGLU.from_weights(old, PREFIX, device=gpu, **keywords)
    x, indices, scores = (to_tensor(a, gpu) for a in samples.inputs((tokens,), hidden=HIDDEN))
    inputs = x.bfloat16(), indices, scores
    before, graph = layer(*inputs), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer(*inputs)
    layer.update(new, PREFIX, **keywords)
    graph.replay()
    assert torch.equal(
        y, package.SwitchGLU.from_weights(new, PREFIX, device=gpu, **keywords)(*inputs)
    )
    assert not torch.equal(y, before)


@PACKAGES
def test_the_layout_of_the_first_tensors_is_kept(package):
    old, keywords, _ = in_an_engine("awq", 0, "cpu")
    new, _, _ = in_an_engine("awq", 1, "cpu")
    layer = package.SwitchGLU.from_weights(old, PREFIX, interleaved=True, **keywords)
    layer.update(new, PREFIX)
    for interleaved in (True, False):
        fresh = package.SwitchGLU.from_weights(new, PREFIX, interleaved=interleaved, **keywords)
        assert np.array_equal(run(layer), run(fresh)) == interleaved


def test_a_module_writes_its_own_buffer_and_not_that_of_a_copy(device):
    old, keywords, old_meant = in_an_engine("awq", 0, device)
    new, _, new_meant = in_an_engine("awq", 1, device)
    with torch.inference_mode():
        first = modules.SwitchGLU.from_weights(old, PREFIX, device=device, **keywords)
    second = copy.deepcopy(first)
    address, layout = second.packed.data_ptr(), second.layout
    second.update(new, PREFIX, **keywords)
    assert (second.packed.data_ptr(), second.layout) == (address, layout)
    assert_computes(run(first), old_meant)
    assert_computes(run(second), new_meant)


@PACKAGES
@pytest.mark.parametrize("shared_width", [0, 64, 96])
def test_a_block(package, shared_width, device):
    old, rule = samples.block(shared_width), switchglu.RoutingRule(2)
    new = {name: tensor[..., ::-1] for name, tensor in old.items()}
    block, expected = (
        package.MoeBlock.from_weights(each, samples.BLOCK, rule, device=device)
        for each in (old, new)
    )
    x = to_tensor(samples.inputs()[0], device)
    assert not torch.equal(block(x), expected(x))
    block.update(new, samples.BLOCK)
    assert torch.equal(block(x), expected(x))
    with pytest.raises(ValueError, match="the update has top 2 of 4"):
        block.update(samples.block(128), samples.BLOCK)
    assert torch.equal(block(x), expected(x))


def with_last_scale(value):
    weights = {name: tensor[::-1].copy() for name, tensor in samples.layer().items()}
    weights[f"{samples.DOWN}.scales"].flat[-1] = value
    return weights


@PACKAGES
@pytest.mark.parametrize(
    ("weights", "keywords", "message"),
    [
        (with_last_scale(np.nan), {}, "holds nan"),
        (with_last_scale(2.0**20), {}, "past float16's range, unlike the old ones"),
        (samples.layer(bits=8), {}, "has gate 4 x 64 x 128 in affine 8-bit.*expected.*4-bit"),
        (samples.layer(bias=True), {}, "with a bias"),
        (samples.layer(), {"experts": range(3)}, "has gate 3 x 64 x 128"),
        (samples.layer(), {"activation": "geglu"}, "geglu.*expected.*swiglu"),
        (samples.layer(), {"act_bits": 8}, "8-bit activations: expected"),
        (samples.layer(), {"batch_invariant": True}, "batch invariant: expected"),
        (samples.layer(), {"device": "cuda:9"}, "device is cuda:9, but the weights are on"),
    ],
)
def test_a_refusal_changes_nothing(package, weights, keywords, message, device):
    layer = package.SwitchGLU.from_weights(samples.layer(), samples.PREFIX, device=device)
    inputs = [to_tensor(argument, device) for argument in samples.inputs()]
    before = to_array(layer(*inputs))
    with pytest.raises(ValueError, match=message):
        layer.update(weights, samples.PREFIX, **keywords)
    np.testing.assert_array_equal(to_array(layer(*inputs)), before)
    layer.update(with_last_scale(0.01), samples.PREFIX)
    assert not np.array_equal(to_array(layer(*inputs)), before)


def test_the_settings_stay():
    settings = {"act_bits": 8, "batch_invariant": True, "activation": "clamped_swiglu"}
    layer = switchglu.SwitchGLU.from_weights(samples.layer(), samples.PREFIX, **settings)
    for given in ({}, settings):
        layer.update(with_last_scale(len(given)), samples.PREFIX, **given)
        samples.assert_computes(layer, with_last_scale(len(given)), activation="clamped_swiglu")
