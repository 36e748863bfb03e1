"""The thread that steps the batcher, as the event loop sees it."""

import asyncio
import threading

from .. import _core
from .._model import NOT_FINITE
from .errors import ApiError, unexpected

Token = tuple[int, str | None]


class Ticket:
    """A submitted request's tokens. They pile up for a slow reader, who stalls nobody else."""

    def __init__(self, number: int) -> None:
        self.number = number
        self._tokens: list[Token] = []
        self._error: ApiError | None = None
        self._news = asyncio.Event()

    def put(self, token: Token) -> None:
        self._tokens.append(token)
        self._news.set()

    def fail(self, error: ApiError) -> None:
        self._error = error
        self._news.set()

    async def take(self) -> list[Token]:
        """All that have come, and at least one."""
        while not self._tokens:
            if self._error is not None:
                raise self._error
            self._news.clear()
            await self._news.wait()
        tokens, self._tokens = self._tokens, []
        return tokens


class Engine:
    """Made and used on the event loop, so a request has its ticket before any token arrives."""

    def __init__(self, batcher: _core.Batcher) -> None:
        self.batcher = batcher
        self.is_failing = False  # Its last step failed, and a GPU that has faulted stays so.
        self._loop = asyncio.get_running_loop()
        self._tickets: dict[int, Ticket] = {}
        self._has_work = threading.Event()
        self._is_closed = False
        self._thread = threading.Thread(target=self._work, name="batcher")
        self._thread.start()

    def submit(self, request: _core.Request) -> Ticket:
        if self._is_closed:
            raise _closing()
        ticket = Ticket(self.batcher.submit(request))
        self._tickets[ticket.number] = ticket
        self._has_work.set()
        return ticket

    def release(self, ticket: Ticket) -> None:
        """Frees its slot, whether or not it has finished. It may be repeated."""
        if self._tickets.pop(ticket.number, None) is not None:
            self.batcher.cancel(ticket.number)

    async def close(self) -> None:
        """Fails the open requests, and waits for the step that is under way."""
        self._is_closed = True
        self._fail_all(_closing())
        self._has_work.set()
        await asyncio.to_thread(self._thread.join)

    def _work(self) -> None:
        while not self._is_closed:
            self._has_work.wait()
            self._has_work.clear()
            try:
                while not self._is_closed and (self.batcher.running or self.batcher.waiting):
                    tokens = self.batcher.step()
                    self.is_failing = False
                    if tokens:
                        self._loop.call_soon_threadsafe(self._deliver, tokens)
            except Exception as error:
                self.is_failing = True
                self._loop.call_soon_threadsafe(self._fail_all, unexpected(error))

    def _deliver(self, tokens: list[tuple[int, int, str | None]]) -> None:
        for number, token, finish in tokens:
            if (ticket := self._tickets.get(number)) is None:
                continue
            if finish == "error":
                ticket.fail(ApiError(500, NOT_FINITE))
            else:
                ticket.put((token, finish))

    def _fail_all(self, error: ApiError) -> None:
        for ticket in list(self._tickets.values()):
            ticket.fail(error)
            self.release(ticket)


def _closing() -> ApiError:
    return ApiError(503, "the server is shutting down")
