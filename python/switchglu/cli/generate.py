"""`switchglu generate`."""

import os
import sys
import time
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from .. import _core
from .._files import home_of, is_gguf, read_text
from .._hub import find_model
from .._model import Generation, Sampling
from . import answers, models, options, terminal


def generate(
    model: models.ModelOption,
    prompt: Annotated[
        str, typer.Option("--prompt", "-p", help="The user's message, or - for standard input.")
    ],
    max_tokens: answers.MaxTokensOption = 1024,
    temperature: answers.TemperatureOption = None,
    top_k: answers.TopKOption = None,
    top_p: answers.TopPOption = None,
    min_p: answers.MinPOption = None,
    repetition_penalty: answers.RepetitionPenaltyOption = None,
    seed: answers.SeedOption = None,
    stop: Annotated[
        list[str] | None, typer.Option(help="End before this text. It may be repeated.")
    ] = None,
    system: answers.SystemOption = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="Continue the prompt, without the chat template.")
    ] = False,
    print_token_ids: Annotated[
        bool, typer.Option("--print-token-ids", help="End with a line of the new ids, in JSON.")
    ] = False,
    ignore_eos: Annotated[
        bool, typer.Option("--ignore-eos", help="Go on past end tokens.")
    ] = False,
    speculate: models.SpeculateOption = 0,
    device: options.DeviceOption = None,
    gpu_memory: options.GpuMemoryOption = None,
    threads: options.ThreadsOption = None,
    dtype: models.DTypeOption = None,
    bits: models.BitsOption = None,
    group_size: models.GroupSizeOption = None,
    mode: models.ModeOption = None,
    batch_invariant: models.BatchInvariantOption = False,
    act_bits: models.ActBitsOption = None,
) -> None:
    """Stream a model's answer. Its reasoning and the rates go to standard error."""
    # The other commands start without this module's libraries.
    from ..text import MAX_CHARACTERS, Prompter, Reply

    if raw and system is not None:
        raise ValueError("--system does not apply to --raw")
    if prompt == "-":
        prompt = _read_standard_input(MAX_CHARACTERS)
    options.use_threads(threads)
    path = find_model(model)

    # The prompt comes first, so that a fault in it is found before gigabytes are read.
    with closing(Prompter(path)) as prompter:
        messages = [] if system is None else [{"role": "system", "content": system}]
        messages.append({"role": "user", "content": prompt})
        context = _context_length(path)
        asked = prompter.raw(prompt, context) if raw else prompter.chat(messages, None, context)
    reply = Reply(prompter.tokenizer, asked, stop or [], ignore_eos)

    decoder = models.load(
        path, device, dtype, bits, group_size, mode, batch_invariant, act_bits, gpu_memory
    )
    sampling = Sampling(
        max_tokens, temperature, top_k, top_p, min_p, seed, ignore_eos, repetition_penalty
    )
    generation = Generation(decoder, asked.ids, sampling, speculate)

    times = [time.perf_counter()]
    with closing(answers.Screen()) as screen:
        for token, finish in generation:
            times.append(time.perf_counter())
            screen.show(*reply.add(token, finish))
            if reply.finish is not None:
                break
    if print_token_ids:
        print(reply.ids, flush=True)

    rates = [f"prefill: {answers.rate(len(asked.ids), times[1] - times[0])}"]
    if len(reply.ids) > 1:
        rates.append(f"decode: {answers.rate(len(reply.ids) - 1, times[-1] - times[1])}")
    if speculate:
        rates.append(models.describe_drafts(generation.batcher))
    rates += models.describe_hits(generation.batcher)
    out = terminal.console(stderr=True)
    if reply.finish == "length" and not generation.is_limited_by_memory:  # That has a warning.
        limit = "--max-tokens" if len(reply.ids) == max_tokens else "the end of the context"
        out.print(f"Cut off by {limit}.", style="dim")
    out.print(f"{models.describe(decoder, generation.batcher)}\n{'; '.join(rates)}", style="dim")
    models.show_profile(generation.batcher.profile())


def _read_standard_input(max_bytes: int) -> str:
    data = sys.stdin.buffer.read(max_bytes + 1)
    if len(data) > max_bytes:
        raise ValueError(f"the prompt on standard input has more than {max_bytes} bytes")
    return data.decode("utf-8-sig", "surrogateescape")


def _context_length(path: Path) -> int | None:
    """It is None without a config.json, which loading then reports."""
    if is_gguf(path):
        return _core.Checkpoint(os.fsencode(path)).context_length
    config = home_of(path) / "config.json"
    return _core.read_context_length(read_text(config).encode()) if config.is_file() else None
