"""`switchglu perplexity`."""

from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from .._arguments import to_bytes
from .._files import home_of
from .._hub import find_model
from .._scoring import Scores
from . import models, options, terminal


def perplexity(
    text: Annotated[Path, typer.Argument(help="A file of UTF-8 text.")],
    model: models.ModelOption,
    reference: Annotated[
        str | None, typer.Option(help="A model to compare with, such as the unquantized one.")
    ] = None,
    context: Annotated[
        int, typer.Option(min=4, max=options.MAX_TOKENS, help="The tokens in a window.")
    ] = 512,
    device: options.DeviceOption = None,
    gpu_memory: options.GpuMemoryOption = None,
    threads: options.ThreadsOption = None,
    dtype: models.DTypeOption = None,
    bits: models.BitsOption = None,
    group_size: models.GroupSizeOption = None,
    mode: models.ModeOption = None,
    act_bits: models.ActBitsOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Measure how well a model predicts a text, and how far it is from a reference."""
    # The other commands start without these modules' libraries.
    from ..text.tokenizer import Tokenizer
    from ..text.windows import read_windows

    if not text.is_file():
        raise FileNotFoundError(f"{text} is not a file: expected the text to be predicted")
    options.use_threads(threads)
    path = find_model(model)
    reference_path = None if reference is None else find_model(reference)

    # A first reading finds a fault in the text or the tokenizers before gigabytes are read.
    tokenizer = Tokenizer(home_of(path))
    ((longest, windows),) = Counter(map(len, read_windows(text, tokenizer, context))).items()
    if reference_path and not tokenizer.shares_vocabulary(Tokenizer(home_of(reference_path))):
        raise ValueError(f"{reference} has another vocabulary than {model}")

    cap = to_bytes("--gpu-memory", gpu_memory)
    if cap is not None and reference_path is not None:
        cap //= 2  # Each model keeps to a cap of its own.
    decoder = models.load(path, device, dtype, bits, group_size, mode, False, act_bits, cap)
    other = None
    if reference_path is not None:
        other = models.load(reference_path, device, dtype, None, None, None, False, None, cap)
        if other.vocab_size != decoder.vocab_size:
            raise ValueError(
                f"{reference} has {other.vocab_size} logits, and {model} has {decoder.vocab_size}"
            )

    for each in filter(None, (decoder, other)):
        if longest > each.context_length:
            raise ValueError(
                f"--context is {context}, but a model's context has {each.context_length} tokens"
            )

    scores = Scores()
    with terminal.progress_bar("Scoring", windows) as advance:
        for window in read_windows(text, tokenizer, context):
            scores.add(window, decoder, other)
            advance(1)

    report = scores.report(other is not None)
    if as_json:
        terminal.print_json({"model": model, "context": context, **report})
        return
    print(f"perplexity: {report['perplexity']:.4f} over {terminal.plural(scores.tokens, 'token')}")
    if other is not None:
        print(f"reference's perplexity: {report['reference_perplexity']:.4f}")
        print(f"KL divergence from it: {report['kl_divergence']:.4f}")
        print(f"equal top tokens: {report['equal_top_tokens']:.1%}")
