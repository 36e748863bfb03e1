"""Small random layers, their inputs, and checkpoints that hold them."""

import json
import os
import struct
from pathlib import Path

import numpy as np
from ml_dtypes import bfloat16, float8_e4m3fn

import oracle

DATA = Path(__file__).parents[1] / "data"
REFERENCE = Path(os.environ.get("SWITCHGLU_REFERENCE") or DATA)
LAYERS = sorted((REFERENCE / "layers").glob("*.safetensors"))
MODELS = sorted((REFERENCE / "models").iterdir())

BLOCK = "model.layers.0.mlp"
PREFIX = f"{BLOCK}.switch_mlp"
EXPERTS, HIDDEN, WIDTH = 4, 128, 64
GATE, UP, DOWN = (f"{PREFIX}.{name}_proj" for name in ("gate", "up", "down"))

FILE_TYPES = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": bfloat16,
    "F8_E4M3": float8_e4m3fn,
    "I64": np.int64,
    "I32": np.int32,
    "U32": np.uint32,
    "U8": np.uint8,
    "I8": np.int8,
}


def projection(module, rows, columns, mode="affine", bits=4, group_size=32, bias=False):
    random = np.random.default_rng(list(module.encode()))
    tensors = {}
    if mode == "none":
        tensors["weight"] = random.normal(0, 0.1, (EXPERTS, rows, columns)).astype(np.float16)
    else:
        # The mask keeps E4M3's NaN out of the codes.
        codes = random.integers(256, size=(EXPERTS, rows, columns * bits // 8), dtype=np.uint8)
        tensors["weight"] = (codes & 0xBF if mode == "mxfp8" else codes).view(np.uint32)
        groups = (EXPERTS, rows, columns // group_size)
        if mode == "affine":
            scales = random.normal(0, 0.3 / 2**bits, groups)
            tensors["scales"] = scales.astype(bfloat16)
            tensors["biases"] = (scales * (1 - 2**bits) / 2).astype(bfloat16)
        else:
            lowest = 4 if mode == "nvfp4" else 120
            tensors["scales"] = random.integers(lowest, lowest + 6, groups, dtype=np.uint8)
    if bias:
        tensors["bias"] = random.normal(0, 0.5, (EXPERTS, rows)).astype(np.float32)
    return {f"{module}.{suffix}": tensor for suffix, tensor in tensors.items()}


def layer(**form):
    return (
        projection(GATE, WIDTH, HIDDEN, **form)
        | projection(UP, WIDTH, HIDDEN, **form)
        | projection(DOWN, HIDDEN, WIDTH, **form)
    )


def block(shared_width=0):
    """A layer with a router and perhaps a gated shared expert, under `BLOCK`."""

    def first(module, rows, columns, **form):
        stacked = projection(f"{BLOCK}.{module}", rows, columns, **form)
        return {name: tensor[0] for name, tensor in stacked.items()}

    weights = layer() | first("gate", EXPERTS, HIDDEN, bits=8)
    if shared_width:
        weights |= first("shared_expert.gate_proj", shared_width, HIDDEN)
        weights |= first("shared_expert.up_proj", shared_width, HIDDEN)
        weights |= first("shared_expert.down_proj", HIDDEN, shared_width)
        weights |= first("shared_expert_gate", 1, HIDDEN)
    return weights


def unstacked(weights, spelling=("gate_proj", "up_proj", "down_proj")):
    names = dict(zip((GATE, UP, DOWN), spelling, strict=True))
    return {
        f"model.layers.0.mlp.experts.{expert}.{names[module]}.{suffix}": tensor[expert]
        for name, tensor in weights.items()
        for module, suffix in [name.rsplit(".", 1)]
        for expert in range(EXPERTS)
    }


def without(weights, part):
    return {name: tensor for name, tensor in weights.items() if part not in name}


def inputs(leading=(5,), top_k=2, dtype=np.float32, hidden=HIDDEN, experts=EXPERTS):
    """x, indices and scores."""
    random = np.random.default_rng(0)
    return (
        random.normal(size=(*leading, hidden)).astype(dtype),
        random.integers(experts, size=(*leading, top_k)),
        random.random((*leading, top_k)).astype(np.float32),
    )


def assert_computes(loaded, weights, prefix=PREFIX, **activation):
    arguments = inputs(hidden=loaded.hidden_size, experts=loaded.num_experts)
    expected = oracle.switch_glu(weights, prefix, *arguments, **activation)
    oracle.assert_close(loaded(*arguments), expected)


def file_bytes(header, data=b""):
    """With the data at an odd offset, as MLX may write it."""
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    text += b" " * (1 - len(text) % 2)
    return struct.pack("<Q", len(text)) + text + data


def write_file(path, weights, metadata=None):
    header, data = {"__metadata__": metadata}, bytearray()
    for name, tensor in weights.items():
        dtype = next(key for key, value in FILE_TYPES.items() if value == tensor.dtype)
        offsets = [len(data), len(data) + tensor.nbytes]
        header[name] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": offsets}
        data += tensor.tobytes()
    path.write_bytes(file_bytes(header, data))
    return path


def read_file(path):
    content = path.read_bytes()
    (length,) = struct.unpack_from("<Q", content)
    header, data = json.loads(content[8 : 8 + length]), content[8 + length :]
    header.pop("__metadata__", None)
    return {
        name: np.frombuffer(
            data[slice(*entry["data_offsets"])], FILE_TYPES[entry["dtype"]]
        ).reshape(entry["shape"])
        for name, entry in header.items()
    }


def write_model(folder, weights, **config):
    write_file(folder / "model.safetensors", weights)
    (folder / "config.json").write_text(json.dumps(config))
    return folder
