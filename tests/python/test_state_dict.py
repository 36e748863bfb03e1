"""`state_dict`, `load_state_dict` and pickles of the `switchglu.torch` modules."""

import copy
import io
import pickle

import pytest

import samples
import switchglu
from samples import BLOCK, PREFIX
from with_torch import to_tensor, torch

modules = pytest.importorskip("switchglu.torch")
safetensors = pytest.importorskip("safetensors.torch")

FORMATS = {
    "affine": {"bias": True},
    "3 bits": {"bits": 3, "group_size": 64},
    "mxfp4": {"mode": "mxfp4"},
    "mxfp8": {"mode": "mxfp8", "bits": 8},
    "nvfp4": {"mode": "nvfp4", "group_size": 16},
    "none": {"mode": "none", "bias": True},
}
SHARED_WIDTHS = {"block": 0, "fused shared expert": 64, "separate shared expert": 96}
RULE = switchglu.RoutingRule(2, normalize=False)


def build(kind, device="cpu", *, is_other=False, **keywords):
    """The other one has the same shapes, and each tensor's rows in reverse."""
    weights = (
        samples.layer(**FORMATS[kind]) if kind in FORMATS else samples.block(SHARED_WIDTHS[kind])
    )
    if is_other:
        weights = {name: tensor[::-1] for name, tensor in weights.items()}
    if kind in FORMATS:
        return modules.SwitchGLU.from_weights(weights, PREFIX, device=device, **keywords)
    return modules.MoeBlock.from_weights(weights, BLOCK, RULE, device=device, **keywords)


def arguments(module):
    arrays = samples.inputs()[: 1 if isinstance(module, modules.MoeBlock) else 3]
    return [to_tensor(array, module.device) for array in arrays]


def run(module):
    return module(*arguments(module))


def assert_same_state(actual, expected):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(*(t.flatten().view(torch.uint8) for t in (actual[name], tensor))), name


def saved_and_loaded(value, **keywords):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **keywords)


@pytest.mark.parametrize("kind", [*FORMATS, *SHARED_WIDTHS])
def test_a_round_trip_is_exact_and_does_not_depend_on_the_device(kind, device):
    source, target = build(kind, device), build(kind, device, is_other=True)
    assert not torch.equal(run(target), run(source))
    state, address = build(kind).state_dict(), target.packed.data_ptr()
    assert_same_state(source.state_dict(), state)
    stored = saved_and_loaded(safetensors.load(safetensors.save(state)), map_location=device)
    assert target.load_state_dict(stored) == ([], [])
    assert torch.equal(run(target), run(source))
    assert_same_state(target.state_dict(), state)
    assert target.packed.data_ptr() == address


def test_the_tensors_are_the_checkpoints():
    weights = samples.layer(bias=True)
    expected = {n.removeprefix(f"{PREFIX}."): to_tensor(t, "cpu") for n, t in weights.items()}
    assert_same_state(build("affine").state_dict(), expected)


@pytest.mark.parametrize("assign", [False, True])
def test_nested_modules_and_their_copies(assign):
    def nest(**keywords):
        parts = {kind: build(kind, **keywords) for kind in ("affine", "block")}
        return torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ModuleDict(parts))

    source, original = nest(), nest(is_other=True)
    target, state = copy.deepcopy(original), source.state_dict()
    assert {"1.affine.up_proj.bias", "1.block.gate.weight"} < state.keys()
    target.load_state_dict(state, assign=assign)
    state["1.affine.up_proj.bias"].zero_()
    for kind, module in target[1].items():
        assert torch.equal(run(module), run(source[1][kind]))
        assert not torch.equal(run(module), run(original[1][kind]))


@pytest.mark.parametrize("kind", ["affine", "separate shared expert"])
def test_settings_belong_to_the_module(kind):
    settings = {"activation": "clipped_swiglu", "swiglu_alpha": 1.3, "swiglu_limit": 0.7}
    settings["batch_invariant"] = True
    with torch.inference_mode():
        target = build(kind, is_other=True, **settings)
    target.load_state_dict(build(kind).state_dict())
    expected = build(kind, **settings)
    assert target.layout == expected.layout
    assert torch.equal(run(target), run(expected))


def test_a_lenient_load_reports_keys_and_keeps_what_is_missing():
    source, target = build("block"), build("block", is_other=True)
    own, state = target.state_dict(), source.state_dict()
    router = {name: tensor for name, tensor in state.items() if name.startswith("gate.")}
    assert target.load_state_dict({}, strict=False) == ([*own], [])
    missing, unexpected = target.load_state_dict(router | {"extra": torch.ones(1)}, strict=False)
    assert ({*missing}, unexpected) == (own.keys() - router.keys(), ["extra"])
    assert_same_state(target.state_dict(), own | router)


def changing(name, change):
    return lambda state: state | {name: change(state.get(name))}


MISMATCHES = [
    (lambda state: samples.without(state, "up_proj.biases"), True, "Missing.*up_proj.biases"),
    (changing("extra", lambda _: torch.ones(1)), True, "Unexpected.*extra"),
    (changing("up_proj.global_scale", lambda _: torch.ones(4)), False, "of another format"),
    (lambda state: {name: t[:2] for name, t in state.items()}, False, "size mismatch"),
    (lambda _: build("3 bits").state_dict(), False, "size mismatch"),
    (lambda _: build("mxfp4").state_dict(), False, "biases"),
    (changing("down_proj.scales", lambda t: t * torch.nan), False, "down_proj.scales"),
    (changing("down_proj.weight", lambda t: t.float()), False, "down_proj.weight is float32"),
    (changing("down_proj.bias", lambda t: t.to("meta")), False, "down_proj.bias is on meta"),
    (changing("down_proj.bias", lambda t: t.tolist()), False, "down_proj.bias is a list"),
]


@pytest.mark.parametrize(("change", "strict", "message"), MISMATCHES)
def test_a_mismatch_leaves_the_module_as_it_was(change, strict, message):
    target = build("affine", is_other=True)
    before, state = run(target), build("affine").state_dict()
    with pytest.raises(RuntimeError, match=message):
        target.load_state_dict(change(state), strict=strict)
    assert torch.equal(run(target), before)
    target.load_state_dict(state)
    assert not torch.equal(run(target), before)


def test_a_compiled_module_follows_a_load_of_its_own_layout_or_another(device):
    source, target = build("none", device), build("none", device, is_other=True)
    compiled = torch.compile(target, fullgraph=True, backend="aot_eager")
    before = compiled(*arguments(target))
    target.load_state_dict(source.state_dict())
    assert torch.equal(compiled(*arguments(target)), run(source))
    assert not torch.equal(run(source), before)

    wider = {name: t.float() * 1.0001 for name, t in source.state_dict().items()}
    expected = modules.SwitchGLU.from_weights(wider, "", device=device)
    target.load_state_dict(wider)
    assert (target.layout, target.weight_bytes) == (expected.layout, expected.weight_bytes)
    assert torch.equal(compiled(*arguments(target)), run(expected))
    assert_same_state(target.state_dict(), wider)


@pytest.mark.parametrize("kind", ["affine", "separate shared expert"])
def test_a_cuda_graph_replays_with_the_loaded_weights(kind, gpu):
    source, target = build(kind, gpu), build(kind, gpu, is_other=True)
    inputs, before, graph = arguments(target), run(target), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = target(*inputs)
    target.load_state_dict(source.state_dict())
    graph.replay()
    assert torch.equal(y, run(source))
    assert not torch.equal(y, before)


@pytest.mark.parametrize("kind", ["affine", "separate shared expert"])
def test_a_pickle_is_whole_and_follows_map_location(kind, device):
    module = build(kind, device, activation="geglu")
    for twin in (pickle.loads(pickle.dumps(module)), saved_and_loaded(module, weights_only=False)):
        assert torch.equal(run(twin), run(module))
    on_cpu = saved_and_loaded(module, weights_only=False, map_location="cpu")
    assert torch.equal(run(on_cpu), run(build(kind, activation="geglu")))


def test_a_damaged_pickle_is_refused():
    module = build("none")
    data, part = pickle.dumps(module), module.state_dict()["up_proj.bias"].numpy().tobytes()
    with pytest.raises(ValueError, match="damaged"):
        pickle.loads(data.replace(part, bytes(len(part))))
