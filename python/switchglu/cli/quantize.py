"""`switchglu quantize`."""

import math
import sys
from pathlib import Path
from typing import Annotated

import typer
from rich.table import Table

from .._files import read_object
from .._hub import find_model
from .._quantization import quality_warning
from ..convert import Conversion, Loss, check_unused, family_of, resolve_format, staged
from . import options, terminal


def quantize(
    model: Annotated[str, typer.Argument(help="A folder, a .gguf file or a Hugging Face id.")],
    out: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    bits: Annotated[
        int | None,
        typer.Option("--bits", min=1, max=32, help="Of a code.", show_default="4, or the mode's"),
    ] = None,
    group_size: Annotated[
        int | None,
        typer.Option(
            "--group-size",
            min=1,
            max=1024,
            help="Weights that share a scale.",
            show_default="64, or the mode's",
        ),
    ] = None,
    mode: Annotated[str, typer.Option("--mode", help="affine, mxfp4, mxfp8 or nvfp4.")] = "affine",
    threads: options.ThreadsOption = None,
) -> None:
    """Write a quantized copy of a model in MLX's format, which mlx-lm loads too."""
    options.use_threads(threads)
    form = resolve_format(group_size, bits, mode)
    check_unused(out)
    source = find_model(model, whole=False, check=lambda config: family_of(read_object(config)))
    conversion = Conversion(source, form)
    if warning := quality_warning(form.bits):
        print(f"switchglu: warning: {warning}", file=sys.stderr)
    if unread := conversion.config.unread():
        print(
            f"switchglu: warning: mlx-lm does not follow this model's {', '.join(unread)}, "
            "so it will refuse the result or run it wrongly",
            file=sys.stderr,
        )
    with (
        terminal.progress_bar("Quantizing", conversion.weights) as advance,
        staged(out, conversion.bytes) as folder,
    ):
        conversion.write(folder, advance)
    _show(conversion, out)


def _show(conversion: Conversion, out: Path) -> None:
    console, losses = terminal.console(), conversion.losses
    console.print(
        f"{terminal.printable(str(out))}: {terminal.format_bytes(conversion.bytes)}, "
        f"{8 * conversion.bytes / conversion.weights:.2f} bits a weight"
    )
    table = Table("tensors", "format", box=None, pad_edge=False)
    table.add_column("weights", justify="right")
    table.add_column("relative error", justify="right")
    for role, form in sorted({(str(t.role), t.format) for t in losses if t.format}):
        alike = [target for target in losses if (target.role, target.format) == (role, form)]
        table.add_row(
            role.replace("_", " "),
            f"{form.mode} {form.bits}-bit, group {form.group_size}",
            f"{sum(math.prod(target.shape) for target in alike):,}",
            f"{sum((losses[target] for target in alike), Loss()).relative:.2%}",
        )
    console.print(table)
    if losses:
        worst = max(losses, key=lambda target: losses[target].relative)
        console.print(f"Largest error: {losses[worst].relative:.2%}, in {worst.module}")
    if conversion.requantizes:
        console.print("The source was already quantized, so these errors add to its own")
    if left_out := conversion.targets.left_out:
        console.print(
            f"Left out: {terminal.plural(len(left_out), 'tensor')} that mlx-lm's text model does "
            f"not use, such as {terminal.printable(left_out[0])}"
        )
