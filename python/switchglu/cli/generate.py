"""`switchglu generate`."""

import os
import re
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
from . import models, options, terminal

# All of C0 and C1 but tab and line feed. `terminal.printable` would also break up emoji.
_CONTROL_CODE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_DEFAULT = "the model's"


def generate(
    model: models.ModelOption,
    prompt: Annotated[
        str, typer.Option("--prompt", "-p", help="The user's message, or - for standard input.")
    ],
    max_tokens: Annotated[
        int,
        typer.Option("--max-tokens", "-n", min=1, max=options.MAX_TOKENS, help="New ones at most."),
    ] = 1024,
    temperature: Annotated[
        float | None,
        typer.Option(
            "--temperature", "-t", min=0, max=100, help="0 is greedy.", show_default=_DEFAULT
        ),
    ] = None,
    top_k: Annotated[
        int | None,
        typer.Option(min=0, help="Keep so many tokens; 0 keeps all.", show_default=_DEFAULT),
    ] = None,
    top_p: Annotated[
        float | None,
        typer.Option(min=0, max=1, help="Keep this much probability.", show_default=_DEFAULT),
    ] = None,
    min_p: Annotated[
        float | None,
        typer.Option(
            min=0, max=1, help="Drop what is below this share of the top.", show_default=_DEFAULT
        ),
    ] = None,
    repetition_penalty: Annotated[
        float | None,
        typer.Option(help="Above 1, discourage the tokens so far.", show_default=_DEFAULT),
    ] = None,
    seed: Annotated[int | None, typer.Option(help="For sampling.", show_default="random")] = None,
    stop: Annotated[
        list[str] | None, typer.Option(help="End before this text. It may be repeated.")
    ] = None,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="Continue the prompt, without the chat template.")
    ] = False,
    print_token_ids: Annotated[
        bool, typer.Option("--print-token-ids", help="End with a line of the new ids, in JSON.")
    ] = False,
    ignore_eos: Annotated[
        bool, typer.Option("--ignore-eos", help="Go on past end tokens.")
    ] = False,
    device: options.DeviceOption = None,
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

    decoder = models.load(path, device, dtype, bits, group_size, mode, batch_invariant, act_bits)
    sampling = Sampling(
        max_tokens, temperature, top_k, top_p, min_p, seed, ignore_eos, repetition_penalty
    )
    generation = Generation(decoder, asked.ids, sampling)

    times = [time.perf_counter()]
    with closing(_Screen()) as screen:
        for token, finish in generation:
            times.append(time.perf_counter())
            screen.show(*reply.add(token, finish))
            if reply.finish is not None:
                break
    if print_token_ids:
        print(reply.ids, flush=True)

    rates = [f"prefill: {_rate(len(asked.ids), times[1] - times[0])}"]
    if len(reply.ids) > 1:
        rates.append(f"decode: {_rate(len(reply.ids) - 1, times[-1] - times[1])}")
    out = terminal.console(stderr=True)
    if reply.finish == "length" and not generation.is_limited_by_memory:  # That has a warning.
        limit = "--max-tokens" if len(reply.ids) == max_tokens else "the end of the context"
        out.print(f"Cut off by {limit}.", style="dim")
    out.print(f"{models.describe(decoder)}\n{'; '.join(rates)}", style="dim")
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


class _Screen:
    """The answer on standard output, and the reasoning on standard error."""

    def __init__(self) -> None:
        self._out = terminal.console().file
        self._aside = terminal.console(stderr=True)
        self._is_reasoning = False

    def show(self, reasoning: str, content: str) -> None:
        if reasoning:
            self._is_reasoning = True
            self._aside.out(_harmless(reasoning), end="", style="dim")
        if content:
            self._end_reasoning()
            print(_harmless(content), end="", file=self._out, flush=True)

    def close(self) -> None:
        self._end_reasoning()
        print(file=self._out, flush=True)

    def _end_reasoning(self) -> None:
        if self._is_reasoning:
            self._is_reasoning = False
            self._aside.out("\n")


def _harmless(text: str) -> str:
    return _CONTROL_CODE.sub(lambda code: terminal.printable(code[0]), text)


def _rate(tokens: int, seconds: float) -> str:
    return f"{terminal.plural(tokens, 'token')} at {tokens / seconds:,.1f} tokens/s"
