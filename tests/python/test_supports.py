"""`SwitchGLU.supports` says what loading and calling would."""

import pytest

import schemes
from engines import EXPERTS, HIDDEN, PREFIX, quantized
from switchglu import SwitchGLU

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}


def compressed(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"g": {"weights": weights}}}


@pytest.mark.parametrize("scheme", schemes.VARIANTS)
def test_every_scheme_that_loads_is_supported_in_whole_groups(scheme, device):
    keywords = {"quantization_config": quantized(scheme).config, "device": device}
    verdict = SwitchGLU.supports(128, 2048, 768, top_k=8, **keywords)
    assert verdict, verdict.reason
    assert "down_proj" in SwitchGLU.supports(128, 2048, 776, **keywords).reason
    assert "gate_proj" in SwitchGLU.supports(128, 2056, 768, **keywords).reason
    # Only NVFP4 has groups of 16.
    assert SwitchGLU.supports(128, 2048, 176, **keywords).ok == scheme.startswith("nvfp4")


@pytest.mark.parametrize(
    ("scheme", "width", "changes", "reason"),
    [
        ("float-quantized", 176, {}, "rows of 176: expected multiples of 32"),
        (schemes.with_preset("W7A16", group_size=32), 128, {}, "has 7 bits in groups of 32"),
        (schemes.with_preset("W4A16", group_size=16), 128, {}, "has groups of 16"),
        (schemes.with_gptq(5, 32, False, "gptq"), 128, {}, "means 5 bits"),
        ("gptq", 128, {"quant_method": "bitsandbytes"}, 'quant_method is "bitsandbytes"'),
        ("gptq", 128, {"rotation": "hadamard"}, "rotated inputs"),
        ("awq", 128, {"version": "gemv"}, 'version is "gemv"'),
    ],
)
def test_the_reason_is_loading_s(scheme, width, changes, reason):
    tensors, config, _ = quantized(scheme, width)
    verdict = SwitchGLU.supports(EXPERTS, HIDDEN, width, quantization_config=config | changes)
    assert not verdict
    assert reason in verdict.reason
    with pytest.raises(ValueError, match=reason):
        SwitchGLU.from_weights(tensors, PREFIX, quantization_config=config | changes)


@pytest.mark.parametrize(
    ("right", "wrong", "reason"),
    [
        ({"num_experts": 4096}, {"num_experts": 4097}, "num_experts is 4097: expected 1 to 4096"),
        ({"hidden_size": 1}, {"hidden_size": 0}, "hidden_size is 0"),
        ({"intermediate_size": 2**18}, {"intermediate_size": 2**40}, "expected 1 to 262144"),
        ({"top_k": 32}, {"top_k": 33}, "top_k is 33"),
        ({"dtype": "float32"}, {"dtype": "float64"}, "float64"),
        ({"dtype": "float16"}, {"dtype": "int32"}, "x is int32"),
        ({"activation": "geglu"}, {"activation": "relu"}, "unknown activation 'relu'"),
        ({"activation": "clamped_swiglu", "swiglu_limit": 1}, {"swiglu_limit": 1}, "belongs to"),
        ({"device": "cpu"}, {"device": "cuda:99"}, "cuda"),
        ({"act_bits": 8}, {"act_bits": 4}, "act_bits is 4"),
        ({"experts": range(8)}, {"experts": range(9)}, "from 0 up to 9"),
        ({"bits": 6}, {"bits": 7}, "no 7-bit form"),
        ({"group_size": 32}, {"group_size": 64}, "96 columns"),
        ({"mode": "mxfp4"}, {"mode": "int4"}, "unknown mode 'int4'"),
    ],
)
def test_each_argument_counts(right, wrong, reason):
    shape = {"num_experts": 8, "hidden_size": 192, "intermediate_size": 96}
    shape |= {"intermediate_size": 128} if "bits" in right else {}
    assert SwitchGLU.supports(**shape | right)
    verdict = SwitchGLU.supports(**shape | wrong)
    assert not verdict
    assert reason in verdict.reason


@pytest.mark.parametrize(
    ("right", "wrong", "reason"),
    [
        ({}, [], "expected a dict"),
        (GPTQ, {"quantization_config": GPTQ}, "quant_method"),
        ({}, {"load_in_4bit": True}, "quant_method"),
        ({"bits": 3, "group_size": 32}, {"bits": 3, "group_size": 16}, "no groups of 16"),
        (
            GPTQ | {"dynamic": {"+:down": {"bits": 8}, "-:head": {}}},
            GPTQ | {"dynamic": {"+:down": {"bits": 7}}},
            "means 7 bits",
        ),
        (compressed(type="float", num_bits=8), compressed(type="float", num_bits=6), "bits is 6"),
        (
            compressed(num_bits=4),
            compressed() | {"config_groups": {"W4A16": ["Linear"]}},
            "config_groups.W4A16",
        ),
        (
            {"quantization": {"quant_algo": "W8A16"}},
            {"quantization": {"quant_algo": "W4A8_AWQ"}},
            'quant_algo is "W4A8_AWQ"',
        ),
    ],
)
def test_every_format_that_a_configuration_declares_counts(right, wrong, reason):
    assert SwitchGLU.supports(8, 256, 128, quantization_config=right)
    assert reason in SwitchGLU.supports(8, 256, 128, quantization_config=wrong).reason


def test_an_unknown_keyword_is_an_error_rather_than_a_verdict():
    with pytest.raises(TypeError, match="unknown keyword 'quantisation_config'"):
        SwitchGLU.supports(8, 256, 128, quantisation_config=GPTQ)
