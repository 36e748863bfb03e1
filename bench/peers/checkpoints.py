"""Seeded weights as each quantizer stores them, for switchglu's importers."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from .weights import FP8_BLOCK, Format, Projection, Weights
from .workload import Workload

PREFIX = "mlp.experts"
_AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]

Tensors = dict[str, torch.Tensor]


def as_mlx(weights: Weights[Projection]) -> Tensors:
    """Returns stacks on the host, under MLX's names for the layer `PREFIX`."""
    tensors = {}
    for name, projection, rows in _projections(weights):
        parts = {"weight": projection.codes.view(torch.int32), "scales": projection.scales}
        if projection.format.is_affine:
            parts["biases"] = projection.offsets
        if projection.bias is not None:
            parts["bias"] = projection.bias
        for part, tensor in parts.items():
            tensors[f"{PREFIX}.{name}.{part}"] = tensor[:, rows].contiguous().cpu()
    return tensors


def write(folder: Path, weights: Weights[Projection], workload: Workload) -> None:
    """Writes a checkpoint of the layer `PREFIX` in the workload's scheme."""
    config: dict[str, Any] = {}
    tensors = {}
    if workload.scheme == "mlx":
        tensors = as_mlx(weights)
    else:
        config["quantization_config"] = _settings(workload.scheme, weights.down.group_size)
        for name, projection, rows in _projections(weights):
            for expert in range(weights.shape.experts):
                for part, tensor in _module(workload.scheme, projection, expert, rows).items():
                    tensors[f"{PREFIX}.{expert}.{name}.{part}"] = tensor.contiguous().cpu().clone()
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))


def _projections(weights: Weights[Projection]) -> list[tuple[str, Projection, slice]]:
    size = weights.shape.intermediate_size
    return [
        ("gate_proj", weights.gate_up, slice(size)),
        ("up_proj", weights.gate_up, slice(size, None)),
        ("down_proj", weights.down, slice(None)),
    ]


def _settings(scheme: str, group_size: int) -> dict[str, Any]:
    integers = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group"}
    settings: dict[str, dict[str, Any]] = {
        "awq": {"bits": 4, "group_size": group_size, "version": "gemm", "zero_point": True},
        "gptq": {"bits": 4, "group_size": group_size, "sym": True, "desc_act": False},
        "compressed-tensors": {
            "format": "pack-quantized",
            "config_groups": {
                "group_0": {"targets": ["Linear"], "weights": integers | {"group_size": group_size}}
            },
        },
        "fp8": {"weight_block_size": [FP8_BLOCK, FP8_BLOCK], "activation_scheme": "dynamic"},
    }
    return {"quant_method": scheme} | settings[scheme]


def _module(scheme: str, projection: Projection, expert: int, rows: slice) -> Tensors:
    codes, scales = projection.codes[expert, rows], projection.scales[expert, rows]
    if projection.format is Format.FP8:
        blocks = scales[::FP8_BLOCK].float()
        return {"weight": codes.view(torch.float8_e4m3fn), "weight_scale_inv": blocks}
    if scheme == "compressed-tensors":
        return {
            "weight_packed": codes.view(torch.int32),
            "weight_scale": scales,
            "weight_shape": torch.tensor([len(codes), 2 * codes.shape[1]]),
        }
    # AWQ and GPTQ have float16 scales, which hold these exactly.
    zeros, halves = projection.zeros[expert, rows].T, scales.T.half()
    if scheme == "gptq":
        return {"qweight": codes.view(torch.int32).T, "qzeros": _words(zeros - 1), "scales": halves}
    columns = torch.stack([codes & 15, codes >> 4], dim=-1).flatten(1).T
    qweight, qzeros = (_words(t.unflatten(1, (-1, 8))[..., _AWQ_ORDER]) for t in (columns, zeros))
    return {"qweight": qweight, "qzeros": qzeros, "scales": halves}


def _words(nibbles: torch.Tensor) -> torch.Tensor:
    nibbles = nibbles.flatten(1)
    return (nibbles[:, ::2] | nibbles[:, 1::2] << 4).contiguous().view(torch.int32)
