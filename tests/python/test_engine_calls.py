"""A call's `out` and `expert_map`, eagerly, under torch.compile and in a CUDA graph."""

import numpy as np
import pytest

import samples
import switchglu
from samples import PREFIX
from with_torch import to_tensor, torch

modules = pytest.importorskip("switchglu.torch")

PACKAGES = pytest.mark.parametrize("package", [switchglu, modules], ids=["plain", "module"])
LOCAL_IDS = [-1, 3, samples.EXPERTS, 0, -1, 2, 2**31 - 1, 1]


def routed(device, tokens=9):
    """Returns arguments with some ids outside the map, the map, and the ids once mapped."""
    x, indices, scores = samples.inputs((tokens,), top_k=4, experts=len(LOCAL_IDS) + 2)
    indices -= 1
    mapped = np.array([*LOCAL_IDS, -1])[indices]
    # An id that indexed the map from outside would find one of these experts.
    padded = torch.tensor([0, *LOCAL_IDS, 0], dtype=torch.int32, device=device)
    x, indices, scores, mapped = (to_tensor(a, device) for a in (x, indices, scores, mapped))
    return (x.bfloat16(), indices, scores), padded[1:-1], mapped


def two_banks():
    first, others = (samples.unstacked(samples.layer(bits=bits)) for bits in (8, 4))
    return others | {name: tensor for name, tensor in first.items() if ".experts.1." in name}


@PACKAGES
@pytest.mark.parametrize("fused", ["1", "0"])
@pytest.mark.parametrize("tokens", [1, 9, 600])
@pytest.mark.parametrize("make", [samples.layer, two_banks])
def test_a_map_gives_the_bits_of_mapped_ids(package, make, tokens, fused, device, monkeypatch):
    monkeypatch.setenv("SWITCHGLU_FUSED", fused)
    layer = package.SwitchGLU.from_weights(make(), PREFIX, device=device)
    (x, indices, scores), local_ids, mapped = routed(device, tokens)
    for given in (scores, None):
        expected = layer(x, mapped, given)
        assert expected.any()
        for expert_map in (local_ids, local_ids.long(), LOCAL_IDS):
            assert torch.equal(layer(x, indices, given, expert_map=expert_map), expected)
        out = torch.full_like(expected, torch.nan)
        assert layer(x, indices.int(), given, out=out, expert_map=local_ids) is out
        assert torch.equal(out, expected)


def test_numpy(layer):
    x, indices, scores = samples.inputs()
    out = np.empty_like(x)
    assert layer(x, indices, scores, out=out, expert_map=[3, 2, 1, 0]) is out
    np.testing.assert_array_equal(out, layer(x, 3 - indices, scores))
    with pytest.raises(ValueError, match="out cannot be written in place"):
        layer(x, indices, scores, out=np.asfortranarray(out))
    with pytest.raises(ValueError, match="out is a list"):
        layer(x, indices, scores, out=out.tolist())
    out.flags.writeable = False
    with pytest.raises(ValueError, match="out is read-only"):
        layer(x, indices, scores, out=out)


@PACKAGES
@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        (lambda x: {"out": x}, "out overlaps x"),
        (lambda x: {"out": x.float()}, "out is float32: expected bfloat16"),
        (lambda x: {"out": x[1:].clone()}, r"out has shape \[8, 128\]: expected \[9, 128\]"),
        (lambda x: {"out": x.T.contiguous().T}, "out cannot be written in place"),
        (lambda x: {"expert_map": x[0]}, "expert_map is bfloat16"),
        (lambda x: {"expert_map": x.int()}, r"expert_map has shape \[9, 128\]"),
        (lambda x: {"expert_map": x.int()[0, :0]}, r"expert_map has shape \[0\]"),
    ],
)
def test_refusals(package, keywords, message, weights, device):
    layer = package.SwitchGLU.from_weights(weights, PREFIX, device=device)
    arguments, _, _ = routed(device)
    with pytest.raises(ValueError, match=message):
        layer(*arguments, **keywords(arguments[0]))


@PACKAGES
def test_autograd_is_not_misled(package, weights, device):
    layer = package.SwitchGLU.from_weights(weights, PREFIX, device=device)
    (x, *routing), _, _ = routed(device)
    out, leaf = torch.ones_like(x), x.clone().requires_grad_()
    for given, written in [(leaf, out), (x, leaf)]:
        with pytest.raises((ValueError, RuntimeError), match="no backward pass"):
            layer(given, *routing, out=written)
    loss = (leaf * out).sum()
    with torch.no_grad():
        layer(leaf, *routing, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_torch_compile(weights, device):
    layer = modules.SwitchGLU.from_weights(weights, PREFIX, device=device)
    arguments, local_ids, mapped = routed(device)
    x, _, scores = arguments
    expected, out = layer(x, mapped, scores), torch.zeros_like(x)
    operands = *arguments, layer.packed, layer.layout, local_ids
    torch.library.opcheck(torch.ops.switchglu.switch_glu_out, (*operands, out.clone()))

    @torch.compile(fullgraph=True, backend="aot_eager")
    def both(*inputs):
        written = layer(*inputs, out=out, expert_map=local_ids)
        return written + layer(*inputs, expert_map=local_ids)

    assert torch.equal(both(*arguments), 2 * expected)
    assert torch.equal(out, expected)
    with pytest.raises(RuntimeError, match="no backward pass"):
        both(x.requires_grad_(), *arguments[1:])


@PACKAGES
@pytest.mark.parametrize("tokens", [1, 9, 600])
def test_a_cuda_graph_reads_the_map_at_each_replay(package, tokens, weights, gpu):
    layer = package.SwitchGLU.from_weights(weights, PREFIX, device=gpu)
    (x, indices, scores), local_ids, mapped = routed(gpu, tokens)
    expected, out = layer(x, mapped, scores), torch.ones_like(x)
    expert_map, graph = torch.full_like(local_ids, -1), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        layer(x, indices, scores, out=out, expert_map=expert_map)
    graph.replay()
    assert not out.any()
    expert_map.copy_(local_ids)
    graph.replay()
    assert torch.equal(out, expected)
