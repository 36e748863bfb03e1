"""The layer in NumPy and float64. It shares no code with the library."""

import numpy as np
from ml_dtypes import float8_e4m3fn

BOUNDS = {"float32": 2e-5, "float16": 3e-3, "bfloat16": 8e-3}
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def e4m3(codes):
    return codes.astype(np.uint8).view(float8_e4m3fn).astype(np.float64)


def dequantize(weights, module, columns):
    """[E, rows, columns]."""
    weight, scales = weights[f"{module}.weight"], weights.get(f"{module}.scales")
    if scales is None:
        return weight.astype(np.float64)
    stream = np.unpackbits(weight.view(np.uint8), axis=-1, bitorder="little")
    stream = stream.reshape(*scales.shape, columns // scales.shape[-1], -1)
    *_, group_size, bits = stream.shape
    codes = stream @ (1 << np.arange(bits))
    if scales.dtype != np.uint8:
        offsets = weights[f"{module}.biases"]
        values = codes * scales.astype(float)[..., None] + offsets.astype(float)[..., None]
    else:
        scale = e4m3(scales) if group_size == 16 else 2.0 ** (scales.astype(int) - 127)
        values = (E2M1[codes] if bits == 4 else e4m3(codes)) * scale[..., None]
    global_scale = np.reshape(weights.get(f"{module}.global_scale", 2688), (-1, 1, 1)) / 2688
    return values.reshape(*weight.shape[:-1], columns) * global_scale


def activate(gate, up, activation="swiglu", swiglu_alpha=1.702, swiglu_limit=None):
    if activation == "geglu":
        return gate * (1 + np.tanh(np.sqrt(2 / np.pi) * (gate + 0.044715 * gate**3))) / 2 * up
    if activation != "swiglu":
        limit = swiglu_limit or {"clipped_swiglu": 7, "clamped_swiglu": 10}[activation]
        gate, up = np.minimum(gate, limit), np.clip(up, -limit, limit)
    if activation == "clipped_swiglu":
        return gate * (1 + np.tanh(swiglu_alpha * gate / 2)) / 2 * (up + 1)
    return gate * (1 + np.tanh(gate / 2)) / 2 * up


def switch_glu(weights, prefix, x, indices, scores=None, **activation):
    """For stacked weights, and ids that are all experts."""

    def project(name, inputs):
        module = f"{prefix}.{name}_proj"
        matrices = dequantize(weights, module, inputs.shape[-1])
        bias = weights.get(f"{module}.bias", np.zeros(matrices.shape[:2])).astype(float)
        return (matrices[indices] @ inputs[..., None])[..., 0] + bias[indices]

    x = x.astype(float)[..., None, :]
    if activation.get("activation") == "relu2":
        each = project("down", np.maximum(project("up", x), 0) ** 2)
    else:
        each = project("down", activate(project("gate", x), project("up", x), **activation))
    return each if scores is None else (each * scores.astype(float)[..., None]).sum(axis=-2)


def assert_close(actual, expected):
    """Within the contract's bound for `actual`'s type."""
    assert actual.shape == expected.shape
    error = np.linalg.norm(actual.astype(float) - expected)
    assert error <= BOUNDS[actual.dtype.name] * np.linalg.norm(expected)
