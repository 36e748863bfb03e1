"""`from_weights` on the tensors that a serving engine holds."""

import math
import re
from types import MappingProxyType

import numpy as np
import pytest

import schemes
import switchglu
from engines import (
    EXPERTS,
    HIDDEN,
    PREFIX,
    assert_computes,
    fused,
    on,
    quantized,
    run,
    stacked,
)
from switchglu import MoeBlock, RoutingRule, SwitchGLU
from with_torch import to_array, torch

GATE_UP, DOWN = f"{PREFIX}.gate_up_proj", f"{PREFIX}.down_proj"
REGULAR = [None, *(name for name in schemes.VARIANTS if name not in schemes.IRREGULAR)]
LAYOUTS = {
    "apart": dict,
    "stacked": stacked,
    "fused": fused,
    "stacked and fused": lambda tensors: stacked(fused(tensors)),
}


def load(tensors, config, **keywords):
    return SwitchGLU.from_weights(tensors, PREFIX, quantization_config=config, **keywords)


@pytest.mark.parametrize("scheme", REGULAR)
def test_every_scheme_in_every_layout(scheme, device, monkeypatch):
    tensors, config, meant = quantized(scheme)
    if device.type == "cuda":
        monkeypatch.setattr(switchglu._layers, "to_host", lambda _: pytest.fail("a round trip"))
    results = []
    for arrange in LAYOUTS.values():
        layer = load(on(device, arrange(tensors)), config, device=device)
        assert layer.plan(5, 2).path == "fused"
        results.append(run(layer))
    assert_computes(results[0], meant)
    for name, result in zip(LAYOUTS, results, strict=True):
        np.testing.assert_array_equal(result, results[0], name)


@pytest.mark.parametrize("scheme", REGULAR)
def test_every_scheme_with_interleaved_rows(scheme, device):
    """Gate and up are then the even and the odd rows of the same fused matrix."""
    tensors, config, meant = quantized(scheme)
    tensors = stacked(fused(tensors))
    rows = np.concatenate([meant[f"{PREFIX}.{name}_proj.weight"] for name in ("gate", "up")], 1)
    halves = {"gate": rows[:, ::2], "up": rows[:, 1::2]}
    # A scale for each half follows its half.
    for name in (name for name, tensor in tensors.items() if tensor.shape == (EXPERTS, 2)):
        if "input_" not in name:
            scales = to_array(tensors[name].float()) ** (-1 if "global" in name else 1)
            ratios = scales[:, :, None] / scales.repeat(64, 1)[:, None, :]
            halves = {n: h * ratios[:, i, :, None] for i, (n, h) in enumerate(halves.items())}
    meant = meant | {f"{PREFIX}.{name}_proj.weight": half for name, half in halves.items()}
    assert_computes(run(load(on(device, tensors), config, device=device, interleaved=True)), meant)


def test_act_order(device):
    tensors, config, meant = quantized("gptq-act-order")
    assert_computes(run(load(on(device, stacked(tensors)), config, device=device)), meant)

    # A fused gate and up have one order, so here up is a copy of gate.
    def doubled(weights):
        return {name: weights[name.replace("up_", "gate_")] for name in weights}

    layer = load(on(device, stacked(fused(doubled(tensors)))), config, device=device)
    assert layer.plan(5, 2).path == "fused"
    assert_computes(run(layer), doubled(meant))


def test_act_order_without_its_g_idx_is_refused():
    tensors, config, _ = quantized("gptq-act-order")
    tensors = {k: v for k, v in stacked(tensors).items() if not k.endswith("down_proj.g_idx")}
    with pytest.raises(ValueError, match=r"down_proj.*g_idx is missing"):
        load(tensors, config)
    assert load(tensors, config | {"static_groups": True}).num_experts == EXPERTS


@pytest.mark.parametrize(
    ("actorder", "reorders"), [("group", True), (True, True), ("weight", False)]
)
def test_compressed_tensors_needs_a_g_idx_where_groups_are_reordered(actorder, reorders):
    weights = {"num_bits": 4, "type": "int", "group_size": 32, "actorder": actorder}
    config = {"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": weights}}}
    parts = {
        "weight_packed": np.ones((2, 64, 8), np.int32),
        "weight_scale": np.ones((2, 64, 2), np.float16),
    }
    tensors = {
        f"{PREFIX}.{name}_proj.{part}": tensor
        for name in ("gate", "up", "down")
        for part, tensor in parts.items()
    }
    if reorders:
        with pytest.raises(ValueError, match="weight_g_idx is missing"):
            load(tensors, config)
    else:
        assert load(tensors, config).num_experts == 2


def test_a_file_may_have_an_engine_s_layout(tmp_path):
    tensors, config, meant = quantized("awq")
    schemes.write_tensors(tmp_path, stacked(fused(tensors)))
    with pytest.raises(ValueError, match="or give its quantization_config"):
        SwitchGLU.load(tmp_path, PREFIX, interleaved=False)
    with pytest.raises(ValueError, match="say whether it is interleaved"):
        SwitchGLU.load(tmp_path, PREFIX, quantization_config=config)
    layer = SwitchGLU.load(tmp_path, PREFIX, quantization_config=config, interleaved=False)
    assert_computes(run(layer), meant)


def test_a_range_of_stacked_experts():
    tensors, config, _ = quantized("nvfp4-modelopt")
    x = np.ones((1, HIDDEN), np.float32)
    share = load(stacked(fused(tensors)), config, experts=range(1, 3))
    assert share.num_experts == 2
    np.testing.assert_array_equal(share(x, [[1, 0]]), load(tensors, config)(x, [[2, 1]]))


def test_a_block():
    tensors, config, _ = quantized("gptq")
    others = {"mlp.gate.weight": torch.eye(EXPERTS, HIDDEN)}
    others |= {n.replace("experts.0", "shared_expert"): t for n, t in tensors.items() if ".0." in n}
    x = torch.randn(5, HIDDEN, generator=torch.Generator().manual_seed(0))
    layer = load(tensors, config)
    for weights in (tensors | others, stacked(fused(tensors)) | fused(others)):
        block = MoeBlock.from_weights(weights, "mlp", RoutingRule(2), quantization_config=config)
        expected = layer(x, *block.route(x)) + layer(x, [[0]] * 5, [[1.0]] * 5)
        torch.testing.assert_close(block(x), expected)


def test_the_configuration_may_be_any_mapping_or_transformers_object():
    transformers = pytest.importorskip("transformers")
    tensors, config, meant = quantized("awq")
    for given in (MappingProxyType(config), transformers.AwqConfig(group_size=64)):
        assert_computes(run(load(tensors, given)), meant)
    with pytest.raises(ValueError, match="quantization_config is a str: expected a dict"):
        load(tensors, "awq")


def gpt_oss(width):
    """Returns MXFP4 experts as vLLM holds gpt-oss's, and the weights that they mean."""
    generator, tensors, meant = torch.Generator().manual_seed(0), {}, {}
    for module, shape in {GATE_UP: (2 * width, HIDDEN), DOWN: (HIDDEN, width)}.items():
        weights = torch.randn(EXPERTS, *shape, generator=generator) / 16
        codes, scales = switchglu.quantize(weights, mode="mxfp4")
        bias = torch.randn(EXPERTS, shape[0], generator=generator)
        parts = {"weight": codes.view(torch.uint8), "weight_scale": scales, "bias": bias}
        tensors |= {f"{module}.{suffix}": part for suffix, part in parts.items()}
        for suffix, part in {"weight": codes, "scales": scales, "bias": bias}.items():
            halves = {"gate": part[:, ::2], "up": part[:, 1::2]}
            for name, half in ({"down": part} if module == DOWN else halves).items():
                meant[f"{PREFIX}.{name}_proj.{suffix}"] = to_array(half.contiguous())
    return tensors, meant


def test_shards_that_are_padded_to_whole_groups(device):
    """As with gpt-oss's 2880 on four ranks, only the last rank's shard is short."""
    width, padded = 352, 96
    tensors, meant = gpt_oss(width)
    keywords = {"activation": "clipped_swiglu", "device": device}
    config = {"quant_method": "mxfp4"}
    assert not SwitchGLU.supports(EXPERTS, HIDDEN, width // 4, quantization_config=config)
    assert SwitchGLU.supports(EXPERTS, HIDDEN, padded, quantization_config=config)
    with pytest.raises(ValueError, match="say whether it is interleaved"):
        load(tensors, config, **keywords)

    def shard(name, tensor, rank):
        if name == f"{DOWN}.bias":
            return tensor * (rank == 0)
        axis = 2 if name.startswith(DOWN) else 1
        size = tensor.shape[axis] * padded // width
        return torch.cat([tensor, torch.zeros_like(tensor)], axis).narrow(axis, rank * size, size)

    shards = ({n: shard(n, t, rank) for n, t in tensors.items()} for rank in range(4))
    y = sum(run(load(on(device, each), config, interleaved=True, **keywords)) for each in shards)
    assert_computes(y, meant, activation="clipped_swiglu")


@pytest.mark.parametrize(
    "scheme",
    [
        schemes.declared(schemes.awq, {"quant_method": "awq"}, group_size=128),
        schemes.with_gptq(4, 128, True, "gptq"),
        schemes.with_preset("W4A16_ASYM", group_size=128),
        "fp8",
    ],
    ids=["awq", "gptq", "compressed-tensors", "fp8"],
)
def test_shards_whose_scales_are_repeated(scheme, device):
    """Each of four ranks has a group and a half, so the scales are repeated for groups of 64."""
    width, ranks = 768, 4
    tensors, config, meant = quantized(scheme, width)
    assert SwitchGLU.supports(EXPERTS, HIDDEN, width // ranks, quantization_config=config)

    def shard(name, tensor, rank):
        is_transposed = name.endswith(("qweight", "qzeros", "scales"))
        axis = int(("down_proj" in name) != is_transposed)
        if tensor.shape[axis] == width // 128:
            tensor = tensor.repeat_interleave(128 // math.gcd(128, width // ranks), axis)
        return tensor.chunk(ranks, axis)[rank]

    kept = {n: t for n, t in tensors.items() if not n.endswith(("g_idx", "weight_shape"))}
    shards = (stacked(fused({n: shard(n, t, r) for n, t in kept.items()})) for r in range(ranks))
    assert_computes(sum(run(load(on(device, s), config, device=device)) for s in shards), meant)


def test_blocks_that_gate_and_up_may_share_are_refused():
    tensors, config, meant = quantized("fp8", 96)
    assert_computes(run(load(stacked(tensors), config)), meant)
    with pytest.raises(ValueError, match="which gate and up of 96 rows may or may not share"):
        load(stacked(fused(tensors)), config)
    tensors, config, _ = quantized("fp8", 192)
    with pytest.raises(ValueError, match="has 4 scales for 384"):
        load(stacked(fused(tensors)), config)


@pytest.mark.parametrize(
    ("scheme", "name", "change", "message"),
    [
        ("awq", f"{GATE_UP}.qweight", None, f"{GATE_UP}.weight is missing"),
        ("awq", f"{GATE_UP}.qweight", lambda t: t[0], "expected [experts, rows, columns]"),
        ("awq", f"{GATE_UP}.qzeros", None, f"{GATE_UP}[0].qzeros is missing"),
        ("awq", f"{DOWN}.scales", lambda t: t[:3], "has shape [3, 2, 256]: expected [4, ...]"),
        ("awq", f"{GATE_UP}.scales", lambda t: t[..., :128], f"{GATE_UP}[0].scales has shape"),
        (
            "awq",
            f"{GATE_UP}.scales",
            lambda t: t / 0,
            f"{GATE_UP}[0].scales (gate's half), as it is converted",
        ),
        ("gptq", f"{GATE_UP}.qzeros", lambda t: t * (torch.arange(32) < 31), "but sym means 8"),
        ("awq", f"{GATE_UP}.bias", lambda _: torch.ones(4, 128), "expected 256 rows"),
        ("awq", f"{GATE_UP}.lora", lambda _: torch.ones(4, 2), "lora is not part of an AWQ"),
        ("awq", f"{PREFIX}.up_proj.qweight", lambda _: torch.ones(4), "not part of the experts'"),
        (None, f"{GATE_UP}.weight", lambda t: t[:, 1:], "as many rows of gate as of up"),
        ("nvfp4-modelopt", f"{GATE_UP}.weight_scale_2", lambda t: t.repeat(1, 2), "has shape [4]"),
        ("pack-quantized", f"{DOWN}.weight_shape", lambda _: torch.ones(4, 2), "is float32"),
    ],
)
def test_a_wrong_tensor_is_named(scheme, name, change, message):
    tensors, config, _ = quantized(scheme)
    tensors = stacked(fused(tensors))
    assert load(tensors, config).num_experts == EXPERTS
    tensor = tensors.pop(name, None)
    if change:
        tensors[name] = change(tensor)
    with pytest.raises(ValueError, match=re.escape(message)):
        load(tensors, config, interleaved=False)


def test_weight_shape_is_needed_where_the_bits_are_not_certain():
    tensors, config, meant = quantized("pack-quantized")
    groups = config["config_groups"] | {"wide": {"weights": {"num_bits": 8}}}
    config = config | {"config_groups": groups}
    assert_computes(run(load(stacked(tensors), config)), meant)
    with pytest.raises(ValueError, match="weight_shape is missing"):
        load(fused(tensors), config)


@pytest.mark.parametrize(
    ("scheme", "suffix"),
    [("awq", "qweight"), ("pack-quantized", "weight_packed"), ("fp8", "weight_scale_inv")],
)
def test_a_missing_tensor_is_named_in_its_scheme(scheme, suffix):
    tensors, config, _ = quantized(scheme)
    tensors = stacked(fused(tensors))
    load(tensors, config)
    del tensors[f"{DOWN}.{suffix}"]
    with pytest.raises(ValueError, match=f"{suffix} is missing"):
        load(tensors, config)


def test_one_wrong_zero_point_contradicts_sym():
    tensors, config, _ = quantized("gptq")
    tensors = stacked(fused(tensors))
    load(tensors, config)
    tensors[f"{DOWN}.qzeros"][-1, -1, -1] ^= 1 << 8
    with pytest.raises(ValueError, match="but sym means 8"):
        load(tensors, config)
