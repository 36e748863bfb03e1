"""The thread that steps the batcher, as the event loop sees it."""

import asyncio
import threading
from collections import Counter
from contextlib import suppress
from typing import NamedTuple

from .. import _core
from .._model import NOT_FINITE, Sampling
from ..text.guide import Guide
from .errors import ApiError, unexpected

_PROBE_SECONDS = 2

Details = tuple[int, list[tuple[float, list[tuple[int, float]]]]]
"""The cached tokens and the log-probabilities, as `Batcher.details` gives them."""


class Token(NamedTuple):
    sequence: int  # Its place in the ticket.
    id: int
    finish: str | None
    details: Details | None


class Ticket:
    """A request's tokens. They pile up for a slow reader, who stalls nobody else."""

    def __init__(self) -> None:
        self.numbers: list[int] = []  # The batcher's, for the sequences.
        self._tokens: list[Token] = []
        self._error: ApiError | None = None
        self._news = asyncio.Event()

    def put(self, token: Token) -> None:
        self._tokens.append(token)
        self._news.set()

    def fail(self, error: ApiError) -> None:
        self._error = self._error or error
        self._news.set()

    async def take(self, seconds: float) -> list[Token]:
        """Gives all that have come, after it has waited up to `seconds` for one."""
        if not self._tokens and self._error is None:
            self._news.clear()
            timer = asyncio.get_running_loop().call_later(seconds, self._news.set)
            try:
                await self._news.wait()
            finally:
                timer.cancel()
        # The other sequences of a ticket would go on giving tokens.
        if self._error is not None and (not self._tokens or len(self.numbers) > 1):
            raise self._error
        tokens, self._tokens = self._tokens, []
        return tokens


class Engine:
    """Made and used on the event loop, so a request has its ticket before any token arrives."""

    def __init__(self, batcher: _core.Batcher) -> None:
        self.batcher = batcher
        self.is_failing = False  # Its last step failed.
        self._loop = asyncio.get_running_loop()
        self._tickets: dict[int, tuple[Ticket, int]] = {}
        self._guides: dict[int, Guide] = {}
        self._lock = threading.Lock()  # No step sees a sequence without its guide.
        self._has_work = threading.Event()
        self._is_closed = False
        self._thread = threading.Thread(target=self._work, name="batcher")
        self._thread.start()

    def submit(self, ticket: Ticket, request: _core.Request, guide: Guide | None = None) -> None:
        """Adds a sequence to the ticket."""
        if self._is_closed:
            raise _closing()
        with self._lock:
            number = self.batcher.submit(request)
            if guide is not None:
                self._guides[number] = guide
        self._tickets[number] = ticket, len(ticket.numbers)
        ticket.numbers.append(number)
        self._has_work.set()

    def release(self, ticket: Ticket, sequence: int | None = None) -> None:
        """Frees the slots of one sequence or of all, finished or not. It may be repeated."""
        for number in ticket.numbers if sequence is None else [ticket.numbers[sequence]]:
            if self._tickets.pop(number, None) is not None:
                self.batcher.cancel(number)
                self._guides.pop(number, None)

    async def close(self) -> None:
        """Fails the open requests, and waits for the step that is under way."""
        self._is_closed = True
        self._fail_all(_closing())
        self._has_work.set()
        await asyncio.to_thread(self._thread.join)

    def _work(self) -> None:
        while not self._is_closed:
            if not self._has_work.wait(_PROBE_SECONDS if self.is_failing else None):
                self._probe()
            self._has_work.clear()
            try:
                while not self._is_closed and (self.batcher.running or self.batcher.waiting):
                    tokens = self.batcher.step()
                    self.is_failing = False
                    if tokens:
                        self._loop.call_soon_threadsafe(
                            self._deliver, tokens, self.batcher.details()
                        )
                        self._guide(tokens)
            except Exception as error:
                self.is_failing = True
                self._loop.call_soon_threadsafe(self._fail_all, unexpected(error))

    def _probe(self) -> None:
        """A server that reports a failure may get no request that would show it to be over."""
        if self.batcher.running or self.batcher.waiting:
            return
        number = self.batcher.submit(Sampling(1, cache_salt=None).request([0]))
        with suppress(Exception):
            self.batcher.step()
            self.is_failing = False
        self.batcher.cancel(number)

    def _guide(self, tokens: list[tuple[int, int, str | None]]) -> None:
        """Gives the batcher the masks for its next step."""
        with self._lock:
            guides = self._guides.copy()
        is_open = {}
        for number, token, finish in tokens if guides else ():
            if (guide := guides.get(number)) is not None:
                is_open[number] = finish is None
                guide.advance(token)
        for number, guide in guides.items():
            if is_open.get(number):
                try:
                    self.batcher.allow(number, guide.masks(self.batcher.draft(number)))
                except ValueError as error:
                    self.batcher.cancel(number)
                    self._loop.call_soon_threadsafe(self._fail, number, ApiError(400, str(error)))

    def _fail(self, number: int, error: ApiError) -> None:
        if (entry := self._tickets.get(number)) is not None:
            entry[0].fail(error)

    def _deliver(
        self, tokens: list[tuple[int, int, str | None]], details: dict[int, Details]
    ) -> None:
        counts = Counter(number for number, _, _ in tokens if details)
        for number, token, finish in tokens:
            own = details.get(number)
            if own is not None and counts[number] > 1:
                own = 0, [own[1].pop(0)]  # A draft was accepted, and each token has its own.
            if (entry := self._tickets.get(number)) is None:
                continue
            ticket, sequence = entry
            if finish == "error":
                ticket.fail(ApiError(500, NOT_FINITE))
            else:
                ticket.put(Token(sequence, token, finish, own))

    def _fail_all(self, error: ApiError) -> None:
        for ticket, _ in list(self._tickets.values()):
            ticket.fail(error)
            self.release(ticket)


def _closing() -> ApiError:
    return ApiError(503, "the server is shutting down")
