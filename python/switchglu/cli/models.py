"""What the commands that run a whole model share."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer
from rich.table import Table

from .. import _core
from .._model import load_decoder
from . import options, terminal

_STAGES = ("attention", "router", "experts", "head")
ERASE_LINE = "\r\x1b[K"

ModelOption = Annotated[
    str, typer.Option("--model", "-m", help="A folder, a .gguf file or a Hugging Face id.")
]
DTypeOption = Annotated[
    options.DType | None,
    typer.Option(
        "--dtype",
        help="The activations' type.",
        show_default="float32 on the CPU, the checkpoint's on a GPU",
    ),
]
BitsOption = Annotated[
    int | None, typer.Option("--bits", min=1, max=32, help="Quantize to so many bits at load.")
]
GroupSizeOption = Annotated[
    int | None, typer.Option("--group-size", min=1, max=1024, help="Quantize in such groups.")
]
ModeOption = Annotated[
    str | None, typer.Option("--mode", help="Quantize to affine, mxfp4, mxfp8, nvfp4 or fp8.")
]
ActBitsOption = Annotated[
    int | None,
    typer.Option("--act-bits", min=8, max=8, help="Quantize activations where that is quicker."),
]
SpeculateOption = Annotated[
    int,
    typer.Option(
        min=0, max=_core.MAX_DRAFTS, help="Draft up to so many tokens, by MTP or prompt lookup."
    ),
]
BatchInvariantOption = Annotated[
    bool, typer.Option("--batch-invariant", help="Keep each token's bits independent of the batch.")
]


def load(
    path: Path,
    device: str | None,
    dtype: options.DType | None,
    bits: int | None,
    group_size: int | None,
    mode: str | None,
    batch_invariant: bool,
    act_bits: int | None,
    gpu_memory: int | str | None = None,
) -> _core.Model:
    """Loads what `find_model` found."""
    name = None if dtype is None else dtype.value
    device = options.choose_device(device)
    with loading() as progress:
        return load_decoder(
            path,
            device,
            name,
            bits,
            group_size,
            mode,
            batch_invariant,
            act_bits,
            progress,
            gpu_memory,
        )


@contextmanager
def loading() -> Iterator[Callable[[int, int], None]]:
    """Gives what counts the layers on a terminal."""
    # Rich's live displays hide the cursor, and Ctrl-C would leave it hidden.
    is_shown = sys.stderr.isatty()

    def show(text: str) -> None:
        if is_shown:
            print(ERASE_LINE + text, end="", file=sys.stderr, flush=True)

    show("Loading")
    try:
        yield lambda done, layers: show(f"Loading: {done} of {terminal.plural(layers, 'layer')}")
    finally:
        show("")


def describe(model: _core.Model, batcher: _core.Batcher | None = None) -> str:
    size = terminal.format_bytes(model.weight_bytes)
    text = f"{model.family}, {size}, {model.dtype} on {model.device}"
    if model.host_bytes:
        text += f", but {terminal.format_bytes(model.host_bytes)} of experts in host memory"
    if batcher and (cache := batcher.expert_cache()):
        text += f", of which {model.device} caches {cache.slots / cache.experts:.0%}"
    return text


def describe_hits(batcher: _core.Batcher) -> list[str]:
    """Says where decoding found its experts, if any were in host memory."""
    cache = batcher.expert_cache()
    if cache is None or not (pairs := cache.hits + cache.fetched + cache.on_cpu):
        return []
    shares = {"hits": cache.hits, "fetched": cache.fetched, "on the CPU": cache.on_cpu}
    return ["experts: " + ", ".join(f"{n / pairs:.0%} {where}" for where, n in shares.items())]


def describe_drafts(batcher: _core.Batcher) -> str:
    drafts = batcher.drafts
    text = f"drafts by {'the MTP head' if drafts.by_mtp_head else 'prompt lookup'}"
    return f"{text}: {drafts.accepted} of {drafts.made} accepted" if drafts.made else text


def show_profile(profile: dict[str, dict[str, float]]) -> None:
    """Prints what `Batcher.profile` gave, if anything, on standard error."""
    table = Table(box=None, pad_edge=False)
    table.add_column("profile")
    for heading in ("tokens", *_STAGES, "distinct experts"):
        table.add_column(heading, justify="right", overflow="fold")
    for phase in ("prefill", "decode"):
        if (row := profile.get(phase)) and (total := sum(row[stage] for stage in _STAGES)):
            times = (f"{terminal.format_seconds(row[s])} ({row[s] / total:.0%})" for s in _STAGES)
            table.add_row(phase, f"{row['tokens']:.0f}", *times, f"{row['distinct_experts']:.1f}")
    if table.rows:
        terminal.console(stderr=True).print(table)
