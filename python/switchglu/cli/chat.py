"""`switchglu chat`."""

from __future__ import annotations

import signal
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from threading import Event
from typing import TYPE_CHECKING

from .. import _core
from .._hub import find_model
from .._model import NOT_FINITE, Sampling
from . import answers, models, options, terminal

if TYPE_CHECKING:
    from ..text import Prompter

_HELP = "Ctrl-C stops an answer, Alt-Enter breaks a line, /clear starts anew, and /exit ends."


def chat(
    model: models.ModelOption,
    system: answers.SystemOption = None,
    max_tokens: answers.MaxTokensOption = options.MAX_TOKENS,
    temperature: answers.TemperatureOption = None,
    top_k: answers.TopKOption = None,
    top_p: answers.TopPOption = None,
    min_p: answers.MinPOption = None,
    repetition_penalty: answers.RepetitionPenaltyOption = None,
    seed: answers.SeedOption = None,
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
    """Talk with a model. Each turn reads only what is new."""
    # The other commands start without this module's libraries.
    from ..text import Prompter

    options.use_threads(threads)
    path = find_model(model)
    opening = [] if system is None else [{"role": "system", "content": system}]
    sampling = Sampling(
        max_tokens, temperature, top_k, top_p, min_p, seed, repetition_penalty=repetition_penalty
    )
    out = terminal.console(stderr=True)
    with closing(Prompter(path)) as prompter:
        # A template that refuses the system message does so before the weights are read.
        prompter.chat([*opening, {"role": "user", "content": "?"}])
        decoder = models.load(
            path, device, dtype, bits, group_size, mode, batch_invariant, act_bits, gpu_memory
        )
        batcher = _core.Batcher(decoder, None, 1, caches_prefixes=True, speculate=speculate)
        batcher.cancel(batcher.submit(sampling.request([0])))  # It checks the options.
        drafts = f"; {models.describe_drafts(batcher)}" if speculate else ""
        out.print(f"{models.describe(decoder, batcher)}{drafts}\n{_HELP}", style="dim")
        messages = opening
        for line in _lines():
            if line.strip() == "/exit":
                break
            if line.strip() == "/clear":
                messages = opening
            elif line.strip():
                asked = [*messages, {"role": "user", "content": line}]
                try:
                    if answer := _answer(batcher, prompter, asked, sampling):
                        messages = [*asked, answer]
                except ValueError as error:
                    out.print(f"switchglu: error: {terminal.printable(str(error))}")


def _lines() -> Iterator[str]:
    """The history stays in memory, so nothing that is typed reaches the disk."""
    if not sys.stdin.isatty():
        yield from (line.removesuffix("\n") for line in sys.stdin)
        return
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings

    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    session: PromptSession[str] = PromptSession("> ", key_bindings=keys)
    with suppress(EOFError):
        while True:
            with suppress(KeyboardInterrupt):
                yield session.prompt()


@contextmanager
def _hearing_ctrl_c() -> Iterator[Event]:
    heard = Event()
    before = signal.signal(signal.SIGINT, lambda *_: heard.set())
    try:
        yield heard
    finally:
        signal.signal(signal.SIGINT, before)


def _answer(
    batcher: _core.Batcher, prompter: Prompter, messages: list[dict[str, str]], sampling: Sampling
) -> dict[str, str] | None:
    """Shows the answer. Gives its message, or none if it was stopped before any words."""
    from ..text import Reply, join

    deltas, times, cached = [], [time.perf_counter()], 0
    with _hearing_ctrl_c() as stopped:
        prompt = prompter.chat(messages, None, batcher.max_length)
        reply = Reply(prompter.tokenizer, prompt, [], ignore_eos=False)
        number = batcher.submit(sampling.request(prompt.ids))
        with closing(answers.Screen()) as screen:
            while reply.finish is None and not stopped.is_set():
                for _, token, finish in batcher.step():
                    if reply.finish is not None:
                        break
                    if finish == "error":
                        raise RuntimeError(NOT_FINITE)
                    cached += batcher.details().get(number, (0,))[0]
                    times.append(time.perf_counter())
                    deltas.append(reply.add(token, finish))
                    screen.show(*deltas[-1])
        batcher.cancel(number)

    notes = {None: ["stopped"], "length": ["cut off"]}.get(reply.finish, [])
    if len(times) > 1:
        wait = terminal.format_seconds(times[1] - times[0])
        notes.append(f"a prompt of {len(prompt.ids)} tokens, {cached} cached, in {wait}")
    if len(times) > 2:
        notes.append(answers.rate(len(times) - 2, times[-1] - times[1]))
    terminal.console(stderr=True).print("; ".join(notes), style="dim")
    reasoning, content = join(*deltas)
    message = {"role": "assistant", "content": content, "reasoning_content": reasoning}
    return message if content else None
