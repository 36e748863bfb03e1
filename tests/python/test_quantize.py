"""`quantize` and `dequantize`, against MLX's results and a decoder in NumPy."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import oracle
import samples
from switchglu import SwitchGLU, dequantize, quantize

FORMS = [
    *(("affine", bits, group) for bits in (2, 3, 4, 5, 6, 8) for group in (32, 64, 128)),
    ("mxfp4", 4, 32),
    ("mxfp8", 8, 32),
    ("nvfp4", 4, 16),
]
PARTS = ("weight", "scales", "biases")


def mlx_cases():
    """The arrays that MLX wrote, with the settings that their shapes give."""
    for path in sorted((samples.REFERENCE / "quantize").glob("*.safetensors")):
        tensors = samples.read_file(path)
        for case in (n.removesuffix(".dequantized") for n in tensors if n.endswith("dequantized")):
            parts = [tensors[f"{case}.{part}"] for part in PARTS if f"{case}.{part}" in tensors]
            theirs = tensors[f"{case}.dequantized"]
            scale = tensors.get(f"{case}.global_scale")
            settings = {
                "mode": path.stem,
                "group_size": theirs.shape[-1] // parts[1].shape[-1],
                "bits": 32 * parts[0].shape[-1] // theirs.shape[-1],
                "global_scale": None if scale is None else scale.item(),
            }
            source = tensors.get(f"{case.partition('.')[0]}.input")
            yield pytest.param(source, parts, theirs, settings, id=f"{path.stem}-{case}")


def decoded(parts, columns):
    named = {f"m.{name}": part[None] for name, part in zip(PARTS, parts, strict=False)}
    return oracle.dequantize(named, "m", columns)[0]


@pytest.mark.parametrize(("source", "parts", "theirs", "settings"), list(mlx_cases()))
def test_against_mlx(source, parts, theirs, settings):
    largest = np.abs(theirs).max(-1, keepdims=True)
    assert np.all(np.abs(dequantize(*parts, **settings) - theirs) <= 2.0**-22 * largest)
    if source is None:
        return
    ours = quantize(source, **settings)
    assert [(p.shape, p.dtype) for p in ours] == [(p.shape, p.dtype) for p in parts]

    def row_errors(weights):
        return np.linalg.norm(weights.astype(np.float64) - source.astype(np.float64), axis=-1)

    rounding = 2.0**-22 * np.linalg.norm(source.astype(np.float64), axis=-1)
    assert np.all(row_errors(dequantize(*ours, **settings)) <= row_errors(theirs) + rounding)


@pytest.mark.parametrize(("mode", "bits", "group_size"), FORMS)
@pytest.mark.parametrize("dtype", [np.float32, np.float16, bfloat16])
def test_every_form_comes_close(mode, bits, group_size, dtype):
    w = np.random.default_rng(0).normal(size=(384, 40)).astype(dtype).T
    parts = quantize(w, group_size, bits, mode)
    weights = decoded(parts, 384)
    np.testing.assert_allclose(
        dequantize(*parts, group_size=group_size, bits=bits, mode=mode), weights, rtol=1e-7
    )
    exact = w.astype(np.float64)
    bound = 0.035 if mode == "mxfp8" else 2.0 ** (1 - bits)
    assert np.linalg.norm(weights - exact) < bound * np.linalg.norm(exact)


@pytest.mark.parametrize("mode", ["affine", "mxfp4", "mxfp8"])
@pytest.mark.parametrize("magnitude", [0, 1e-36, 1e37])
def test_weights_of_any_magnitude(mode, magnitude):
    w = (np.random.default_rng(0).normal(size=(2, 3, 128)) * magnitude).astype(np.float32)
    back = dequantize(*quantize(w, mode=mode), bits=8 if mode == "mxfp8" else 4, mode=mode).astype(
        np.float64
    )
    assert np.linalg.norm(back - w) <= 0.15 * np.linalg.norm(w.astype(np.float64))


@pytest.mark.parametrize("deviation", [1e-7, 1e-6, 1e-5, 1e-4])
@pytest.mark.parametrize("bits", [4, 8])
def test_float16_scales_do_not_underflow(bits, deviation, device):
    torch = pytest.importorskip("torch")
    w = torch.tensor(np.random.default_rng(0).normal(0, deviation, (16, 256))).half().to(device)
    miss = dequantize(*quantize(w, bits=bits), bits=bits).double() - w.double()
    assert miss.norm() < 2.0 ** (1 - bits) * w.double().norm()


@pytest.mark.parametrize(("mode", "bits", "group_size"), [*FORMS, ("fp8", 8, 32), ("fp8", 8, 128)])
def test_dequantize_solves_the_format_or_calls_it_ambiguous(mode, bits, group_size):
    w = np.random.default_rng(0).normal(size=(4, 128)).astype(np.float32)
    how = {"bits": bits, "group_size": group_size}
    parts = quantize(w, mode=mode, **how)
    expected = dequantize(*parts, mode=mode, **how)
    for key, value in how.items():
        np.testing.assert_array_equal(dequantize(*parts, mode=mode, **{key: value}), expected)
    if mode == "affine" and bits * group_size in (128, 192, 256, 384, 512):
        with pytest.raises(ValueError, match=f"ambiguous.*{bits} bits in groups of {group_size}"):
            dequantize(*parts)
    else:
        np.testing.assert_array_equal(dequantize(*parts, mode=mode), expected)


def test_tracing_solves_the_format_too():
    torch = pytest.importorskip("torch")
    pytest.importorskip("switchglu.torch")
    parts = quantize(torch.ones(4, 128), bits=8, group_size=32)
    fakes = [part.to("meta") for part in parts]
    for operands in (parts, fakes):
        assert torch.ops.switchglu.dequantize(*operands, bits=8).shape == (4, 128)
        with pytest.raises(ValueError, match="ambiguous"):
            torch.ops.switchglu.dequantize(*operands)


def test_no_weights():
    parts = quantize(np.empty((0, 128), np.float16))
    assert [part.shape for part in parts] == [(0, 16), (0, 2), (0, 2)]
    assert dequantize(*parts, bits=4).shape == (0, 128)


def test_a_layer_loads_the_result():
    rng = np.random.default_rng(0)
    weights = {}
    for name in ("gate_proj", "up_proj", "down_proj"):
        parts = quantize(rng.normal(0, 0.1, (4, 128, 128)).astype(np.float16), bits=6)
        weights |= {f"{samples.PREFIX}.{name}.{n}": p for n, p in zip(PARTS, parts, strict=True)}
    samples.assert_computes(SwitchGLU.from_weights(weights, samples.PREFIX, bits=6), weights)


def test_tensors_give_tensors():
    torch = pytest.importorskip("torch")
    w = torch.linspace(-1, 1, 128, dtype=torch.bfloat16)
    parts = quantize(w, bits=8)
    assert [part.dtype for part in parts] == [torch.uint32, torch.bfloat16, torch.bfloat16]
    back = dequantize(*parts, bits=8, dtype=torch.bfloat16)
    torch.testing.assert_close(back, w, atol=0.01, rtol=0)


ONES = np.ones((2, 64), np.float32)


@pytest.mark.parametrize(
    ("w", "settings", "message"),
    [
        (ONES[:, :48], {}, "divides into groups of 64"),
        (ONES.astype(np.float64), {}, "w is float64"),
        (ONES.astype(np.int32), {}, "w is int32"),
        (ONES * np.inf, {}, "w holds inf"),
        (ONES, {"bits": 7}, "no 7-bit form, only 2, 3, 4, 5, 6, 8"),
        (ONES, {"bits": 0}, "bits is 0"),
        (ONES, {"group_size": 0}, "group_size is 0"),
        (ONES, {"group_size": 64, "mode": "mxfp4"}, "no groups of 64, only of 32"),
        (ONES, {"mode": "int4"}, "unknown mode"),
        (ONES, {"mode": "none"}, "not a quantization"),
        (ONES, {"global_scale": 1}, "has no global_scale"),
        (ONES, {"mode": "nvfp4", "global_scale": 0}, "global_scale is 0"),
        (ONES, {"mode": "nvfp4", "global_scale": 0.5}, "a larger global_scale"),
        (ONES * 3000, {"mode": "nvfp4"}, "expected at most 2688"),
    ],
)
def test_quantize_refuses(w, settings, message):
    with pytest.raises(ValueError, match=message):
        quantize(w, **settings)


def test_dequantize_refuses_parts_that_do_not_fit_the_settings():
    codes, scales, biases = quantize(ONES)
    assert np.array_equal(dequantize(codes, scales, biases, bits=4), ONES)
    for parts, settings, message in [
        ((codes, scales), {"bits": 4}, "mode affine needs biases"),
        ((codes, scales, biases), {"mode": "mxfp4"}, "has no biases"),
        ((codes, scales), {"mode": "mxfp4"}, "scales is float32: expected uint8"),
        (
            (codes, scales, biases),
            {"bits": 8, "group_size": 64},
            r"w_q has shape \[2, 8\]: expected \[2, 16\] for 8",
        ),
        ((codes, scales, biases[:1]), {"bits": 4}, "biases has shape"),
        ((codes, scales * np.nan, biases), {"bits": 4}, "scales holds"),
        ((codes, scales, biases), {"dtype": "int8"}, "dtype is int8"),
    ]:
        with pytest.raises(ValueError, match=message):
            dequantize(*parts, **settings)
