"""`state_dict`, `load_state_dict` and pickles of the `switchglu.torch` modules."""

import copy
import io
import pickle
import re
from functools import partial

import numpy as np
import pytest

import samples
import switchglu
from samples import BLOCK, EXPERTS, HIDDEN, PREFIX, WIDTH
from with_torch import to_tensor, torch

modules = pytest.importorskip("switchglu.torch")
safetensors = pytest.importorskip("safetensors.torch")

MODULES = (samples.GATE, samples.UP, samples.DOWN)


def with_global_scales():
    scales = np.float32([900, 1500, 2100, 2700])
    return samples.layer(mode="nvfp4", group_size=16) | {
        f"{m}.global_scale": scales for m in MODULES
    }


def in_fp8():
    weights = samples.layer(mode="none")
    for module in MODULES:
        parts = switchglu.quantize(weights[f"{module}.weight"], 32, mode="fp8")
        weights[f"{module}.weight"], weights[f"{module}.scales"] = parts
    return weights


def with_zero_points():
    weights, random = samples.layer(), np.random.default_rng(0)
    for module in MODULES:
        shape = weights.pop(f"{module}.biases").shape
        weights[f"{module}.scales"] = weights[f"{module}.scales"].astype(np.float16)
        weights[f"{module}.zero_points"] = random.integers(16, size=shape, dtype=np.uint8)
    return weights


def in_act_order():
    weights, random = samples.layer(bias=True), np.random.default_rng(0)
    for module, columns in zip(MODULES, (HIDDEN, HIDDEN, WIDTH), strict=True):
        orders = np.tile(np.arange(columns, dtype=np.int32), (EXPERTS, 1))
        weights[f"{module}.column_order"] = random.permuted(orders, axis=1)
    return weights


def with_one_unquantized_expert():
    plain = samples.unstacked(samples.layer(mode="none"))
    return samples.without(samples.unstacked(samples.layer()), ".experts.2.") | {
        name: tensor for name, tensor in plain.items() if ".experts.2." in name
    }


def with_a_selection_bias():
    return samples.block() | {f"{BLOCK}.gate.e_score_correction_bias": np.float32([9, 0, 1, -9])}


LAYERS = {
    "affine": partial(samples.layer, bias=True),
    **{f"{n} bits": partial(samples.layer, bits=n, group_size=64) for n in (2, 3, 5, 6, 8)},
    "mxfp4": partial(samples.layer, mode="mxfp4"),
    "mxfp8": partial(samples.layer, mode="mxfp8", bits=8),
    "nvfp4": partial(samples.layer, mode="nvfp4", group_size=16),
    "global scales": with_global_scales,
    "fp8": in_fp8,
    "zero points": with_zero_points,
    "none": partial(samples.layer, mode="none", bias=True),
    "act-order": in_act_order,
    "mixed experts": with_one_unquantized_expert,
}
BLOCKS = {
    "block": samples.block,
    "selection bias": with_a_selection_bias,
    "fused shared expert": partial(samples.block, 128),
    "separate shared expert": partial(samples.block, 96),
}


def build(kind, device="cpu", *, is_other=False, **keywords):
    """The other one has the same shapes, and each tensor's rows in another order."""
    weights = (LAYERS | BLOCKS)[kind]()
    if is_other:
        # If the router's rows moved as the experts do, a block would compute the same.
        weights = {n: np.roll(t, 2 if ".gate." in n else 1, axis=0) for n, t in weights.items()}
    if kind == "fp8":
        keywords["mode"] = "fp8"
    if kind in LAYERS:
        return modules.SwitchGLU.from_weights(weights, PREFIX, device=device, **keywords)
    scoring = "sigmoid" if kind == "selection bias" else "softmax"
    rule = switchglu.RoutingRule(2, scoring=scoring, normalize=False)
    return modules.MoeBlock.from_weights(weights, BLOCK, rule, device=device, **keywords)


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


def as_state(array):
    return to_tensor(array.view(np.int32) if array.dtype == np.uint32 else array, "cpu")


def saved_and_loaded(value, **keywords):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **keywords)


@pytest.mark.parametrize("kind", LAYERS | BLOCKS)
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


@pytest.mark.parametrize(
    "kind", ["affine", "3 bits", "mxfp4", "mxfp8", "none", "mixed experts", "selection bias"]
)
def test_the_tensors_are_the_checkpoints(kind):
    prefix = re.compile(rf"{BLOCK}\.(\w+\.)?" if kind in LAYERS else rf"{BLOCK}\.")
    weights = (LAYERS | BLOCKS)[kind]()
    expected = {prefix.sub("", name): as_state(t) for name, t in weights.items()}
    assert_same_state(build(kind).state_dict(), expected)


@pytest.mark.parametrize("kind", ["fused shared expert", "separate shared expert"])
def test_a_shared_expert_is_one_expert_however_it_is_packed(kind):
    weights, state = BLOCKS[kind](), build(kind).state_dict()
    names = [name for name in weights if ".shared_expert." in name or ".switch_mlp." in name]
    expected = {n.removeprefix(f"{BLOCK}."): as_state(weights[n]) for n in names}
    # The router and the shared expert's gate differ in format, so both are held in float32.
    assert {state.pop(f"{n}.weight").dtype for n in ("gate", "shared_expert_gate")} == {
        torch.float32
    }
    assert_same_state(state, expected)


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
    (lambda state: samples.without(state, "up_proj.scales"), False, "up_proj comes as"),
    (changing("up_proj.global_scale", lambda _: torch.ones(4)), False, "comes as.*global_scale"),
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


@pytest.mark.parametrize("kind", ["affine", "fp8", "separate shared expert"])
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
