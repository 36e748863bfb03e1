"""Which tensors make a layer. Each refusal is one change away from a layer that loads."""

import re

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn, float8_e8m0fnu

import samples
from samples import DOWN, EXPERTS, GATE, HIDDEN, PREFIX, UP, WIDTH, assert_computes, without
from switchglu import SwitchGLU

FORMS = {
    "affine": {},
    "affine6": {"bits": 6, "group_size": 64},
    "mxfp4": {"mode": "mxfp4"},
    "mxfp8": {"mode": "mxfp8", "bits": 8},
    "nvfp4": {"mode": "nvfp4", "group_size": 16},
    "none": {"mode": "none"},
}
EXPERT = "model.layers.0.mlp.experts"


def load(weights, **options):
    return SwitchGLU.from_weights(weights, PREFIX, **options)


def assert_refused(weights, message, **options):
    with pytest.raises(ValueError, match=re.escape(message)):
        load(weights, **options)


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_format_may_be_declared_or_inferred(form):
    weights = samples.layer(**form, bias=True)
    assert_computes(load(weights), weights)
    assert_computes(load(weights, **form), weights)


@pytest.mark.parametrize("form", [{"mode": "mxfp4"}, {"bits": 4}, {"group_size": 32}])
def test_a_format_is_refused_unless_something_is_quantized(form):
    weights = samples.layer(mode="none")
    assert_refused(weights, f"{GATE}.weight is not quantized", **form)
    weights |= samples.projection(DOWN, HIDDEN, WIDTH, mode="mxfp4")
    assert_computes(load(weights, **form), weights)


def test_a_stacked_layer_is_found_from_its_block(weights):
    assert_computes(SwitchGLU.from_weights(weights, PREFIX.removesuffix(".switch_mlp")), weights)


def test_each_projection_has_its_own_format():
    weights = (
        samples.projection(GATE, WIDTH, HIDDEN, bits=3, bias=True)
        | samples.projection(UP, WIDTH, HIDDEN, mode="none")
        | samples.projection(DOWN, HIDDEN, WIDTH, mode="mxfp4")
    )
    assert_computes(load(weights), weights)
    assert "differ in format" in load(weights).plan(1, 2).reason


@pytest.mark.parametrize("bits", [6, 8])
def test_shapes_overrule_declared_bits(bits):
    weights = samples.layer(bits=bits, group_size=64)
    assert_computes(load(weights, bits=4, group_size=64, mode="affine"), weights)


def test_offsets_may_be_wider_than_scales(weights):
    weights = weights | {f"{DOWN}.biases": weights[f"{DOWN}.biases"].astype(np.float32) * 1.001}
    assert_computes(load(weights), weights)


@pytest.mark.parametrize(
    ("form", "suffix", "dtype"),
    [
        ("affine", "weight", np.int32),
        ("mxfp4", "scales", float8_e8m0fnu),
        ("nvfp4", "scales", float8_e4m3fn),
    ],
)
def test_same_bits_under_another_type(form, suffix, dtype):
    weights = samples.layer(**FORMS[form])
    retyped = {f"{UP}.{suffix}": weights[f"{UP}.{suffix}"].view(dtype)}
    assert_computes(load(weights | retyped), weights)


def test_layout_of_weights_is_free(weights):
    awkward = {name: np.asfortranarray(tensor) for name, tensor in weights.items()}
    awkward[f"{UP}.weight"] = weights[f"{UP}.weight"].astype(">u4")
    assert_computes(load(awkward | {"unrelated": object()}), weights)


def test_each_projection_and_expert_has_its_own_global_scale():
    weights = samples.layer(**FORMS["nvfp4"]) | {
        f"{GATE}.global_scale": np.float32(2688),
        f"{UP}.global_scale": np.array(2 * 2688, np.float32),
        f"{DOWN}.global_scale": np.array([100, 200, 3000, 4], np.float32),
    }
    assert_computes(load(weights), weights)


@pytest.mark.parametrize("spelling", [("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")])
@pytest.mark.parametrize("prefix", [EXPERT, "model.layers.0.mlp", PREFIX])
def test_unstacked_experts(weights, spelling, prefix):
    assert_computes(SwitchGLU.from_weights(samples.unstacked(weights, spelling), prefix), weights)


def test_empty_prefix(weights):
    bare = {name.removeprefix(f"{PREFIX}."): tensor for name, tensor in weights.items()}
    assert_computes(SwitchGLU.from_weights(bare, ""), weights)


def test_unstacked_experts_must_be_whole(weights):
    experts = samples.unstacked(weights)
    assert_refused(without(experts, "experts.2."), f"{EXPERT}.2 is missing")
    assert_refused(without(experts, "experts.0."), f"{EXPERT}.0 is missing")
    assert_refused(without(experts, "3.up_proj"), f"{EXPERT}.3.up_proj.weight is missing")
    assert_refused(without(experts, "1.up_proj.scales"), f"{EXPERT}.1.up_proj.scales is missing")


def test_unstacked_experts_may_differ_in_format(weights):
    experts, name = samples.unstacked(weights), f"{EXPERT}.3.down_proj.scales"
    experts[name] = experts[name].astype(np.float32)
    samples.assert_computes(SwitchGLU.from_weights(experts, PREFIX), weights)


def test_unknown_prefix_lists_the_layers_of_experts(weights):
    layers = {
        name.replace("layers.0", f"layers.{number}"): tensor
        for name, tensor in weights.items()
        for number in (10, 2)
    }
    dense = {"model.layers.1.mlp.up_proj.weight": np.ones((2, 2), np.float32)}
    listed = ", ".join(PREFIX.replace(".0.", f".{number}.") for number in (2, 10))
    assert_refused(layers | dense, f"no experts under '{PREFIX}': expected {listed}")
    assert_refused(dense, "no experts under any prefix")
    many = {n.replace(".0.", f".{i}."): t for n, t in weights.items() for i in range(1, 10)}
    assert_refused(many, "expected one of 9 prefixes")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"group_size": 64, "bits": 0}, "weight is declared with 0 bits: expected 2, 3, 4, 5, 6"),
        ({"group_size": 64, "bits": -4}, "weight is declared with -4 bits"),
        ({"group_size": 64, "bits": 33}, "weight is declared with 33 bits"),
        ({"group_size": 0, "bits": 4}, "weight is declared with group size 0"),
        ({"group_size": -64, "bits": 4}, "weight is declared with group size -64"),
        ({"group_size": 32}, "scales has shape [4, 64, 2], which for 128 columns"),
        ({"mode": "int4"}, "weight is declared with mode 'int4': expected affine, fp8, mxfp4"),
        ({"mode": "none"}, "weight is declared unquantized"),
        ({"mode": "mxfp4"}, "scales is bfloat16 in mode mxfp4: expected uint8"),
        ({"mode": "mxfp4", "bits": 8}, "weight is declared with 8 bits in mode mxfp4"),
    ],
)
def test_wrong_declaration(options, message):
    weights = samples.layer(group_size=64)
    assert_computes(load(weights, group_size=64, bits=4, mode="affine"), weights)
    assert_refused(weights, f"{GATE}.{message}", **options)


def last_set_to(value):
    def change(tensor):
        tensor = tensor.copy()
        tensor.flat[-1] = value
        return tensor

    return change


def constant(shape, dtype, value=1):
    return lambda _: np.full(shape, value, dtype)


@pytest.mark.parametrize(
    ("form", "suffix", "change", "message"),
    [
        ("affine", "weight", None, "is missing"),
        ("affine", "biases", None, "is missing: mode affine needs it"),
        ("mxfp4", "scales", None, f"is missing and {UP}.weight is uint32"),
        ("mxfp4", "biases", constant((4, 64, 4), bfloat16), "is there, but mode mxfp4 has no"),
        ("none", "biases", constant((4, 64, 4), bfloat16), "is there, but mode none has no"),
        ("affine", "global_scale", constant((), "f4"), "is there, but mode affine has no"),
        ("affine", "g_idx", constant(128, "i4"), "is not part of an MLX module"),
        ("affine", "lora.a", constant(128, "f4"), "is not part of an MLX module"),
        ("affine", "weight", lambda t: t.view("f4"), "is float32: expected uint32"),
        ("affine", "scales", lambda t: t.astype("f8"), "is float64"),
        ("affine", "scales", lambda t: t.astype("i4"), "is int32: expected bfloat16"),
        ("affine", "biases", lambda t: t.astype("u1"), "is uint8: expected bfloat16"),
        ("affine", "bias", lambda t: t.astype("i4"), "is int32: expected float32"),
        ("nvfp4", "global_scale", constant((), "f2"), "is float16: expected float32"),
        ("affine", "weight", lambda t: t[0], "has shape [64, 16]: expected [experts, rows"),
        ("affine", "weight", lambda t: t[..., :14], "has shape [4, 64, 14], which for 128"),
        ("affine", "weight", lambda t: t[..., :0], "has shape [4, 64, 0], which is empty"),
        ("affine", "scales", lambda t: t[:3], "has shape [3, 64, 4]: expected [4, 64, 4]"),
        ("affine", "scales", lambda t: t[0, 0, 0], "has shape []"),
        ("affine", "biases", lambda t: t[..., :2], "has shape [4, 64, 2]: expected [4, 64, 4]"),
        ("affine", "bias", lambda t: t[0], "has shape [64]: expected [4, 64]"),
        ("mxfp4", "scales", lambda t: t[..., :3], "has shape [4, 64, 3], which for 128"),
        ("none", "weight", lambda t: t[..., 1:], "has shape [4, 64, 127]: expected 128 columns"),
        ("nvfp4", "global_scale", constant(3, "f4"), "has shape [3]: expected [] or [4]"),
        ("affine", "scales", last_set_to(np.inf), "holds inf at bfloat16 element 1023"),
        ("affine", "biases", last_set_to(np.nan), "holds nan"),
        ("affine", "bias", last_set_to(-np.inf), "holds -inf"),
        ("none", "weight", last_set_to(np.nan), "holds nan"),
        ("mxfp4", "scales", last_set_to(0xFF), "holds nan"),
        ("nvfp4", "scales", last_set_to(0x7F), "holds nan"),
        ("mxfp8", "weight", last_set_to(0xFF00), "holds nan"),
        ("nvfp4", "global_scale", constant((), "f4", np.inf), "holds inf"),
    ],
)
def test_wrong_tensor(form, suffix, change, message):
    weights, name = samples.layer(**FORMS[form], bias=True), f"{UP}.{suffix}"
    assert load(weights).num_experts == EXPERTS
    tensor = weights.pop(name, None)
    if change:
        weights[name] = change(tensor)
    assert_refused(weights, f"{name} {message}")


@pytest.mark.parametrize(
    ("module", "kept", "message"),
    [
        (UP, np.s_[:3], f"{UP}.weight has 3 experts: expected 4, like {GATE}.weight"),
        (DOWN, np.s_[:3], f"{DOWN}.weight has 3 experts: expected 4"),
        (UP, np.s_[:, :32], f"{UP}.weight has 32 rows: expected 64"),
        (DOWN, np.s_[:, :96], f"for 96 columns (the rows of {DOWN}.weight)"),
    ],
)
def test_projections_must_agree(weights, module, kept, message):
    cut = {name: tensor[kept] for name, tensor in weights.items() if name.startswith(module)}
    assert_refused(weights | cut, message)


@pytest.mark.parametrize(("axis", "most"), [(0, 4096), (1, 2**18), (2, 2**18)])
def test_size_limits(axis, most):
    def sized(extent):
        ones = np.ones([extent if each == axis else 1 for each in range(3)], np.float16)
        return {f"{GATE}.weight": ones, f"{UP}.weight": ones, f"{DOWN}.weight": ones.swapaxes(1, 2)}

    layer = load(sized(most))
    assert (layer.num_experts, layer.intermediate_size, layer.hidden_size)[axis] == most
    with pytest.raises(ValueError, match=rf"_proj.weight has {most + 1} \w+: expected at most"):
        load(sized(most + 1))


@pytest.mark.parametrize(
    "activation",
    [
        {"activation": "geglu"},
        {"activation": "clipped_swiglu"},
        {"activation": "clipped_swiglu", "swiglu_alpha": 0.5, "swiglu_limit": 0.25},
    ],
)
def test_activation(weights, activation):
    assert_computes(load(weights, **activation), weights, **activation)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"activation": "relu"}, "unknown activation 'relu'"),
        ({"activation": "clipped_swiglu", "swiglu_limit": 0}, "swiglu_limit is 0"),
        ({"activation": "clipped_swiglu", "swiglu_limit": np.inf}, "swiglu_limit is inf"),
        ({"activation": "clipped_swiglu", "swiglu_alpha": np.nan}, "swiglu_alpha is nan"),
        ({"swiglu_alpha": 2}, "swiglu_alpha belongs to clipped_swiglu"),
        ({"swiglu_limit": 7}, "but the activation is swiglu"),
        ({"bits": 4.5}, "bits is 4.5"),
        ({"group_size": 2**40}, "group_size is 1099511627776"),
        ({"device": "tpu"}, "unknown device 'tpu'"),
        ({"device": "cuda:99"}, "cuda"),
    ],
)
def test_wrong_option(weights, options, message):
    assert_refused(weights, message, **options)
