"""A layer's tensors as a serving engine holds them: stacked, with gate and up fused."""

import functools
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import oracle
import samples
import schemes
from with_torch import to_array, to_tensor, torch

PREFIX = "mlp.experts"
EXPERTS, HIDDEN = samples.EXPERTS, 256
NAMES = ("gate_proj", "up_proj", "down_proj")
Tensors = dict[str, torch.Tensor]


class Quantized(NamedTuple):
    tensors: Tensors  # They have a module for each expert.
    config: dict[str, Any] | None
    meant: dict[str, Any]  # The weights that they stand for, stacked.


@functools.cache
def quantized(
    scheme: str | Callable[..., Any] | None, width: int = 128, seed: int = 0
) -> Quantized:
    generator = torch.Generator().manual_seed(seed)
    shapes = dict(zip(NAMES, [(width, HIDDEN), (width, HIDDEN), (HIDDEN, width)], strict=True))
    plain = {
        f"{PREFIX}.{expert}.{name}.weight": torch.randn(shape, generator=generator) / 16
        for expert in range(EXPERTS)
        for name, shape in shapes.items()
    }
    stored, meant, config = {}, {}, None
    if scheme is not None:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "config.json")
            path.write_text("{}")
            stored, meant = schemes.VARIANTS.get(scheme, scheme)(plain, path.parent)
            config = json.loads(path.read_text())["quantization_config"]
    tensors = {name: t for name, t in plain.items() if name not in meant} | stored
    return Quantized(
        {name: t.detach().contiguous() for name, t in tensors.items()},
        config,
        {name: to_array(t.detach()) for name, t in stacked(plain | meant).items()},
    )


def stacked(tensors: Tensors) -> Tensors:
    first = f"{PREFIX}.0."
    return {
        f"{PREFIX}.{end}": torch.stack([tensors[f"{PREFIX}.{e}.{end}"] for e in range(EXPERTS)])
        for end in (name.removeprefix(first) for name in tensors if name.startswith(first))
    }


def fused(tensors: Tensors) -> Tensors:
    """Joins each expert's gate and up. Like vLLM's, the result has no usable `weight_shape`."""
    result = {}
    for name, gate in tensors.items():
        suffix = name.rpartition(".")[2]
        if ".up_proj." in name or suffix == "weight_shape":
            continue
        if ".gate_proj." not in name or suffix == "g_idx":
            joined = gate
        elif (up := tensors[name.replace("gate_", "up_")]).numel() == 1:
            joined = torch.stack([gate, up]).flatten()
        else:
            joined = torch.cat([gate, up], 1 if suffix in ("qweight", "qzeros", "scales") else 0)
        result[name.replace("gate_", "gate_up_")] = joined
    return result


def on(device: torch.device, tensors: Tensors) -> Tensors:
    return {name: tensor.to(device) for name, tensor in tensors.items()}


def run(layer: Any, tokens: int = 5) -> Any:
    arguments = samples.inputs((tokens,), hidden=HIDDEN)
    return to_array(layer(*(to_tensor(argument, layer.device) for argument in arguments)))


def assert_computes(y: Any, meant: dict[str, Any], **activation: Any) -> None:
    arguments = samples.inputs((len(y),), hidden=HIDDEN)
    oracle.assert_close(y, oracle.switch_glu(meant, PREFIX, *arguments, **activation))
