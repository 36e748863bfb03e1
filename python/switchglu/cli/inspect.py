"""`switchglu inspect`."""

import itertools
import os
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.padding import Padding
from rich.table import Table

from .. import _core
from .._arguments import to_bytes
from .._files import is_gguf
from .._hub import find_model
from . import options, terminal


def inspect(
    model: Annotated[
        str, typer.Argument(help="A folder, a .safetensors or .gguf file, or a Hugging Face id.")
    ],
    tokens: options.TokensOption = "1",
    top_k: options.TopKOption = None,
    device: options.DeviceOption = None,
    gpu_memory: options.GpuMemoryOption = None,
    dtype: options.DTypeOption = options.DType.bfloat16,
    as_json: options.JsonOption = False,
) -> None:
    """Show each layer's formats, size and path, with the reason. Reads only the headers."""
    counts = options.parse_counts("--tokens", tokens)
    device = options.choose_device(device)
    path = find_model(model, whole=False)
    checkpoint = _core.Checkpoint(os.fsencode(path))

    layers: list[dict[str, Any]] = []
    for prefix in checkpoint.layers():
        spec = checkpoint.spec(prefix)
        k = options.choose_top_k(top_k, checkpoint, spec)
        plans = [{"tokens": n, "top_k": k, **spec.plan(n, k, dtype.value, device)} for n in counts]
        layers.append({"prefix": prefix, **spec.describe(), "plans": plans})

    report = {
        "model": model,
        "device": device,
        "dtype": dtype.value,
        "weight_bytes": sum(layer["weight_bytes"] for layer in layers),
        "decoder_refusal": _decoder_refusal(path),
        "layers": layers,
    }
    cap = to_bytes("--gpu-memory", gpu_memory)
    is_placed = not report["decoder_refusal"] and (device != "cpu" or cap is not None)
    report["placement"] = _placement(path, device, cap) if is_placed else None
    if as_json:
        terminal.print_json(report)
    else:
        _show(report)


def _decoder_refusal(path: Path) -> str | None:
    """Why config.json rules out `generate` and `serve`, if it does."""
    if is_gguf(path):
        return None  # It has opened, so its metadata describes a model of the decoder's.
    if not (config := path / "config.json").is_file():
        return "a whole model is a folder with a config.json"
    try:
        _core.check_config(config.read_bytes(), True)
    except ValueError as error:
        return str(error)
    return None


def _placement(path: Path, device: str, gpu_memory: int | None) -> dict[str, Any]:
    try:
        sizes = _core.Model.place(os.fsencode(path), device, gpu_memory)
    except ValueError as error:
        return {"refusal": str(error)}
    return dict(zip(("device_bytes", "host_bytes", "spare_bytes"), sizes, strict=True))


def _describe_placement(placement: dict[str, Any], device: str) -> str:
    if refusal := placement.get("refusal"):
        return f"It would not load: {terminal.printable(refusal)}"
    on_device, on_host, spare = map(terminal.format_bytes, placement.values())
    if not placement["host_bytes"]:
        return f"All {on_device} of weights go to {device}, which then has {spare} left."
    return (
        f"{on_host} of experts stay in host memory. The rest, with room for two layers of them, "
        f"takes {on_device} of {device}, which then has {spare} left for "
        "the KV cache, a step, and a cache of experts."
    )


def _show(report: dict[str, Any]) -> None:
    out = terminal.console()
    out.print(
        f"{terminal.printable(report['model'])}: {terminal.plural(len(report['layers']), 'layer')} "
        f"of experts, {terminal.format_bytes(report['weight_bytes'])}, "
        f"planned for {report['dtype']} on {report['device']}"
    )
    if refusal := report["decoder_refusal"]:
        out.print(f"Only its layers run, not `generate` or `serve`: {terminal.printable(refusal)}")
    if report["placement"]:
        out.print(_describe_placement(report["placement"], report["device"]))
    # Neighbours that differ only in name are shown once.
    for layer, run in itertools.groupby(report["layers"], lambda layer: layer | {"prefix": None}):
        out.print()
        out.print(_heading([terminal.printable(each["prefix"]) for each in run]), style="bold")
        out.print(Padding.indent(_details(layer), 2))


def _heading(prefixes: list[str]) -> str:
    if len(prefixes) <= 2:
        return ", ".join(prefixes)
    return f"{prefixes[0]} to {prefixes[-1]} ({len(prefixes)} layers)"


def _details(layer: dict[str, Any]) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="dim", no_wrap=True)
    table.add_column(overflow="fold")
    table.add_row("shape", terminal.format_shape(layer))
    for names, text in terminal.format_projections(layer).items():
        table.add_row(names, text)
    for bank in layer.get("other_experts", []):
        for names, text in terminal.format_projections(bank).items():
            table.add_row(f"{names} of {terminal.plural(bank['num_experts'], 'expert')}", text)
    for plan in layer["plans"]:
        table.add_row(
            f"{terminal.plural(plan['tokens'], 'token')}, top-{plan['top_k']}",
            f"{plan['path']} ({plan['kernel']}): {plan['reason']}",
        )
    return table
