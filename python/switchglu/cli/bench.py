"""`switchglu bench`: its options, and whether they ask for a layer or for a whole model."""

from pathlib import Path
from typing import Annotated, Any

import typer

from .. import _core
from .._files import is_gguf
from .._hub import find_model
from . import bench_layer, bench_model, models, options
from .shapes import DEFAULT_SHAPE, MODELS, SHAPES, is_random_model

_WHOLE = "For a whole model"
_LAYER = "For one layer"


def _option(panel: str, *names: str, **keywords: Any) -> Any:
    return typer.Option(*names, rich_help_panel=panel, **keywords)


def bench(
    model: Annotated[
        str | None,
        typer.Option(
            "--model",
            "-m",
            help=f"A checkpoint, a Hugging Face id, or with random weights: {', '.join(MODELS)}.",
        ),
    ] = None,
    device: options.DeviceOption = None,
    gpu_memory: options.GpuMemoryOption = None,
    threads: options.ThreadsOption = None,
    dtype: Annotated[
        options.DType | None,
        typer.Option(help="The activations' type.", show_default="bfloat16 for a layer"),
    ] = None,
    mode: Annotated[
        str | None, typer.Option(help="Of the weights: affine, mxfp4, mxfp8, nvfp4, fp8 or none.")
    ] = None,
    bits: Annotated[int | None, typer.Option(min=1, max=32, help="Of the weights.")] = None,
    group_size: Annotated[int | None, typer.Option(min=1, max=1024, help="Of the weights.")] = None,
    batch_invariant: models.BatchInvariantOption = False,
    act_bits: models.ActBitsOption = None,
    as_json: options.JsonOption = False,
    shape: Annotated[
        str | None,
        _option(_LAYER, help=f"Random weights: {', '.join(SHAPES)}.", show_default=DEFAULT_SHAPE),
    ] = None,
    layer: Annotated[
        str | None, _option(_LAYER, help="A prefix in the model.", show_default="the first")
    ] = None,
    tokens: Annotated[
        str | None, _option(_LAYER, help="Counts, separated by commas.", show_default="1,16,512")
    ] = None,
    top_k: Annotated[
        int | None, _option(_LAYER, min=1, max=options.MAX_TOP_K, help="Experts for each token.")
    ] = None,
    width: Annotated[
        int | None, _option(_LAYER, min=1, max=_core.MAX_WIDTH, help="Of a shape's experts.")
    ] = None,
    skewed: Annotated[
        bool, _option(_LAYER, "--skewed", help="Send every token to the same experts.")
    ] = False,
    streams: Annotated[
        str | None, _option(_WHOLE, help="Sequences at once, such as 1,32.", show_default="1")
    ] = None,
    prompt_tokens: Annotated[
        str | None, _option(_WHOLE, help="Of each, such as 128,4096.", show_default="128")
    ] = None,
    max_tokens: Annotated[
        int | None,
        _option(_WHOLE, "--max-tokens", "-n", min=2, help="New ones.", show_default="256"),
    ] = None,
    warmup_tokens: Annotated[
        int | None, _option(_WHOLE, min=0, help="New ones in an untimed run.", show_default="8")
    ] = None,
    runs: Annotated[
        int | None, _option(_WHOLE, min=3, max=1000, help="Of each path.", show_default="3")
    ] = None,
    ignore_eos: Annotated[
        bool, _option(_WHOLE, "--ignore-eos", help="Go on past end tokens.")
    ] = False,
) -> None:
    """Time the fused and unfused paths: in the whole model given by -m, or else in one layer."""
    options.use_threads(threads)
    device = options.choose_device(device)
    for_layer = _given(
        shape=shape, layer=layer, tokens=tokens, top_k=top_k, width=width, skewed=skewed
    )
    for_model = _given(
        streams=streams,
        prompt_tokens=prompt_tokens,
        max_tokens=max_tokens,
        warmup_tokens=warmup_tokens,
        runs=runs,
        ignore_eos=ignore_eos,
        gpu_memory=gpu_memory,
    )
    if for_model and (for_layer or model is None):
        other = f"{_first_flag(for_layer)} is for one layer" if for_layer else "there is no --model"
        raise ValueError(f"{_first_flag(for_model)} is for a whole model, but {other}")

    if model is not None and not for_layer and (for_model or not _is_layer_file(Path(model))):
        source = bench_model.Source(
            model, device, dtype, bits, group_size, mode, batch_invariant, act_bits, gpu_memory
        )
        for_model.pop("gpu_memory", None)
        bench_model.bench_model(source, bench_model.Settings(**for_model), as_json)
        return

    dtype = dtype or options.DType.bfloat16
    if model is None:
        if layer is not None:
            raise ValueError("--layer needs --model")
        name = shape or DEFAULT_SHAPE
        subject = bench_layer.of_shape(name, top_k, dtype, mode, bits, group_size, width)
    elif is_random_model(model):
        raise ValueError(f"{_first_flag(for_layer)} is for one layer: give --shape {model}, not -m")
    elif (shape, mode, bits, group_size, width) == (None,) * 5:
        subject = bench_layer.of_model(find_model(model, whole=False), layer, top_k)
    else:
        raise ValueError(
            "--shape, --mode, --bits, --group-size and --width do not apply to --model's layers"
        )
    counts = "1,16,512" if tokens is None else tokens
    bench_layer.bench_layer(
        subject, counts, device, dtype, skewed, batch_invariant, act_bits, as_json
    )


def _is_layer_file(path: Path) -> bool:
    return path.is_file() and not is_gguf(path)


def _given(**values: Any) -> dict[str, Any]:
    return {name: v for name, v in values.items() if v is not None and v is not False}


def _first_flag(given: dict[str, Any]) -> str:
    return "--" + next(iter(given)).replace("_", "-")
