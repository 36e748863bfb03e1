"""A request on its way through the engine, whatever its API."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from .._model import token_ids
from ..text import Delta, Prompt, Prompter, PromptTooLongError, Reply, ToolCall, join
from ..text.guide import Guide, Guides
from .engine import Engine, Ticket, Token
from .errors import ApiError
from .request import Chat, Input, Request, Text

_LEAST_LOG_PROB = -9999.0  # JSON has no infinity.
_MAX_PROMPT_SCORES = 1 << 19  # They all come at once.


class Score(NamedTuple):
    token: int
    log_prob: float | None
    top: list[tuple[int, float]]


class Usage(NamedTuple):
    """These are counts of tokens. A prompt counts once, however many choices it has."""

    prompt: int
    cached: int
    new: int
    reasoning: int


@dataclass
class Choice:
    index: int
    prompt: Prompt
    reply: Reply
    guide: Guide | None
    cached_tokens: int = 0

    @property
    def finish(self) -> str | None:
        reply = self.reply
        return "tool_calls" if reply.calls and reply.finish == "stop" else reply.finish


class Event(NamedTuple):
    """What is new in a choice. Its calls follow its text."""

    choice: Choice
    delta: Delta = Delta()
    calls: Sequence[ToolCall] = ()
    scores: Sequence[Score] = ()
    is_last: bool = False

    @staticmethod
    def join(events: Sequence[Event]) -> Event:
        if len(events) == 1:
            return events[0]
        calls = [call for event in events for call in event.calls]
        scores = [score for event in events for score in event.scores]
        delta = join(*(event.delta for event in events))
        return Event(events[0].choice, delta, calls, scores, events[-1].is_last)


def encode(prompter: Prompter, request: Request, prompt: Input, max_length: int | None) -> Prompt:
    if isinstance(prompt, Chat):
        return prompter.chat(
            prompt.messages,
            prompt.variables,
            max_length,
            tools=prompter.shown_tools(request.form),
            hints=prompt.hints,
        )
    if isinstance(prompt, Text):
        return prompter.raw(prompt.text, max_length, adds_start=False)
    if isinstance(prompt, str):
        return prompter.raw(prompt, max_length)
    if max_length is not None and len(prompt) >= max_length:
        raise PromptTooLongError(len(prompt), max_length)
    return Prompt(token_ids("prompt", prompt))


class Completion:
    """Making one renders, encodes and compiles, and so is for a worker thread."""

    def __init__(
        self, request: Request, prompter: Prompter, guides: Guides, max_length: int
    ) -> None:
        self.request = request
        self._tokenizer = prompter.tokenizer
        self._ticket = Ticket()
        self._masks: list[bytes] = []  # For each choice's first token.
        self.choices: list[Choice] = []
        self.first_token_time: float | None = None
        form, sampling = request.form, request.sampling
        if form.is_constrained and sampling.ignore_eos:
            raise ValueError("ignore_eos leaves a schema or a call no way to end")
        for given in request.prompts:
            prompt = encode(prompter, request, given, max_length)
            guide = guides.start(prompter.grammar(form, prompt)) if form.is_constrained else None
            self._masks += [b"" if guide is None else guide.mask()] * request.n
            for _ in range(request.n):
                finder = prompter.call_finder(form)
                reply = Reply(self._tokenizer, prompt, request.stops, sampling.ignore_eos, finder)
                own = None if guide is None else guide.copy()
                self.choices.append(Choice(len(self.choices), prompt, reply, own))
        self._unfinished = len(self.choices)
        if sampling.scores_prompt:
            tokens = sum(len(choice.prompt.ids) for choice in self.choices)
            if (count := tokens * (1 + (sampling.log_probs or 0))) > _MAX_PROMPT_SCORES:
                raise ValueError(
                    f"the echo would have {count} log-probabilities: "
                    f"expected at most {_MAX_PROMPT_SCORES}"
                )

    @property
    def is_finished(self) -> bool:
        return self._unfinished == 0

    def start(self, engine: Engine, at_once: int) -> None:
        """Whatever comes of it, `stop` must follow.

        Further choices start as earlier ones end, so that other requests get their turn.
        """
        for _ in range(at_once):
            self._start_next(engine)

    def _start_next(self, engine: Engine) -> None:
        if (index := len(self._ticket.numbers)) == len(self.choices):
            return
        choice, sampling = self.choices[index], self.request.sampling
        seed = sampling.seed
        if seed is not None and (turn := index % self.request.n):
            seed = (seed + turn) % 2**64
        own = replace(sampling, max_tokens=sampling.max_tokens or 1, seed=seed)
        try:
            engine.submit(
                self._ticket, own.request(choice.prompt.ids, self._masks[index]), choice.guide
            )
        except ValueError as error:
            raise ApiError(400, str(error)) from None

    def stop(self, engine: Engine) -> None:
        engine.release(self._ticket)

    async def next(self, engine: Engine, seconds: float) -> list[Event]:
        """Joins what it can of the tokens that have come, so that a loop that lags catches up.

        It gives none if none comes within `seconds`.
        """
        runs: dict[int, list[list[Event]]] = {}
        for token in await self._ticket.take(seconds):
            choice = self.choices[token.sequence]
            if choice.reply.finish is not None:
                continue
            event = self._add(choice, token)
            own = runs.setdefault(token.sequence, [[]])
            own[-1].append(event)
            if event.is_last:
                self._unfinished -= 1
                engine.release(self._ticket, token.sequence)
                self._start_next(engine)
            elif event.calls:
                own.append([])
        if runs and self.first_token_time is None:
            self.first_token_time = time.monotonic()
        return [Event.join(run) for own in runs.values() for run in own if run]

    def usage(self) -> Usage:
        firsts = self.choices[:: self.request.n]
        return Usage(
            sum(len(choice.prompt.ids) for choice in firsts),
            sum(choice.cached_tokens for choice in firsts),
            sum(len(choice.reply.ids) for choice in self.choices),
            sum(choice.reply.reasoning_tokens for choice in self.choices),
        )

    def bytes_of(self, token: int) -> bytes:
        return self._tokenizer.bytes_of(token)

    def text_of(self, choice: Choice) -> str:
        """Gives its prompt as the client wrote it."""
        given = self.request.prompts[choice.index // self.request.n]
        return given if isinstance(given, str) else self._tokenizer.decode(choice.prompt.ids)

    def _add(self, choice: Choice, token: Token) -> Event:
        cached, log_probs = token.details or (0, [])
        choice.cached_tokens += cached
        scored = [*choice.prompt.ids[1:], token.id] if len(log_probs) > 1 else [token.id]
        scores = [
            Score(number, _finite(own), [(other, _finite(value)) for other, value in top])
            for number, (own, top) in zip(scored, log_probs, strict=False)
        ]
        reply = choice.reply
        if self.request.sampling.max_tokens == 0:
            reply.finish = "length"
            return Event(choice, scores=scores[:-1], is_last=True)
        known = len(reply.calls)
        delta = reply.add(token.id, token.finish)
        return Event(choice, delta, reply.calls[known:], scores, reply.finish is not None)


def _finite(log_prob: float) -> float:
    return max(_LEAST_LOG_PROB, log_prob)
