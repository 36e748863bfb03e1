"""What each route does."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass

from aiohttp import web
from aiohttp.typedefs import Handler

from ..text import Prompter, PromptTooLongError
from ..text.guide import Guides
from . import apis
from .apis import Answer, Writer
from .apis.bodies import parse
from .completion import Completion, encode
from .engine import Engine
from .errors import ApiError, unexpected
from .monitor import COMPLETION, HUNG_UP, STREAM_STATUS
from .request import Json, Request
from .transfers import Transfers

Reader = Callable[[Json], tuple[Request, Writer]]

_SILENT_SECONDS = 10
_MAX_COUNTED_TOKENS = 1 << 20


@dataclass(frozen=True)
class Settings:
    name: str
    sequences: int  # That may run at once.
    places: int  # Requests that may be open at once, running or not.
    stall_seconds: float  # How long a client may leave its upload or its stream standing.


class Routes:
    def __init__(
        self, engine: Engine, prompter: Prompter, guides: Guides, settings: Settings
    ) -> None:
        self._engine = engine
        self._prompter = prompter
        self._guides = guides
        self._settings = settings
        self._transfers = Transfers(settings.places, settings.stall_seconds)
        self._started = int(time.time())
        self._open = 0

    async def health(self, request: web.Request) -> web.Response:
        batcher = self._engine.batcher
        counts = {"running": batcher.running, "waiting": batcher.waiting, "open": self._open}
        if self._engine.is_failing:
            return web.json_response({"status": "failing", **counts}, status=503)
        return web.json_response({"status": "ok", **counts})

    async def models(self, request: web.Request) -> web.Response:
        return web.json_response({"object": "list", "data": [self._describe()]})

    async def model(self, request: web.Request) -> web.Response:
        """Like the other routes, it takes any name."""
        return web.json_response(self._describe())

    def _describe(self) -> Json:
        return {
            "id": self._settings.name,
            "object": "model",
            "created": self._started,
            "owned_by": "switchglu",
            "max_model_len": self._engine.batcher.max_length,
        }

    def generating(self, read: Reader) -> Handler:
        """Gives the handler of an API."""

        async def handle(request: web.Request) -> web.StreamResponse:
            async with self._admitted(request) as members:
                return await self._complete(request, *read(members))

        return handle

    async def count_tokens(self, request: web.Request) -> web.Response:
        async with self._admitted(request) as members:
            ids = await self._encode(apis.messages.read(members)[0])
        return web.json_response({"input_tokens": len(ids)})

    async def tokenize(self, request: web.Request) -> web.Response:
        async with self._admitted(request) as members:
            ids = await self._encode(apis.tokenize.read(members))
        return web.json_response(
            {"count": len(ids), "max_model_len": self._engine.batcher.max_length, "tokens": ids}
        )

    async def _encode(self, asked: Request) -> list[int]:
        """A client may count a prompt to learn how much too long it is."""
        limit = max(self._engine.batcher.max_length, _MAX_COUNTED_TOKENS)
        return (await asyncio.to_thread(encode, self._prompter, asked, asked.prompts[0], limit)).ids

    @asynccontextmanager
    async def _admitted(self, request: web.Request) -> AsyncIterator[Json]:
        """A request takes its place only once its body has come, so no stalled upload has one."""
        body = await self._transfers.read_body(request)
        if self._open >= self._settings.places:
            message = f"the queue is full, with {self._open} requests open: try again later"
            raise ApiError(429, message, code="queue_full")
        self._open += 1
        try:
            members = parse(body)
            try:
                yield members
            except PromptTooLongError as error:
                param = next((name for name in ("prompt", "input") if name in members), "messages")
                raise ApiError(
                    400, str(error), param=param, code="context_length_exceeded"
                ) from None
            except ValueError as error:
                raise ApiError(400, str(error)) from None
            except RecursionError:
                raise ApiError(400, "the request is nested too deeply") from None
        finally:
            self._open -= 1

    async def _complete(
        self, request: web.Request, asked: Request, writer: Writer
    ) -> web.StreamResponse:
        engine = self._engine
        completion = await asyncio.to_thread(
            Completion, asked, self._prompter, self._guides, engine.batcher.max_length
        )
        request[COMPLETION] = completion
        # When a client disconnects, aiohttp cancels this task.
        try:
            completion.start(engine, self._settings.sequences)
            answer = writer(self._settings.name, completion)
            if asked.stream:
                return await self._stream(request, completion, answer)
            while not completion.is_finished:
                for event in await completion.next(engine, _SILENT_SECONDS):
                    answer.add(event)
            return web.json_response(await asyncio.to_thread(answer.whole))
        finally:
            completion.stop(engine)

    async def _stream(
        self, request: web.Request, completion: Completion, answer: Answer
    ) -> web.StreamResponse:
        headers = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
        response = web.StreamResponse(headers=headers)
        try:
            await response.prepare(request)
            chunks, written = answer.opening(), time.monotonic()
            try:
                while not completion.is_finished:
                    # A comment keeps the line open in the queue, a long prompt or a long call.
                    if chunks or time.monotonic() - written >= _SILENT_SECONDS:
                        data = answer.encode(chunks) or b":\n\n"
                        await self._transfers.write(request, response, data)
                        written = time.monotonic()
                    events = await completion.next(self._engine, _SILENT_SECONDS)
                    chunks = [chunk for event in events for chunk in answer.add(event)]
                chunks += answer.closing()
            except ConnectionError:
                raise
            except Exception as error:
                # The status has been sent, so the error becomes the last event.
                failure = error if isinstance(error, ApiError) else unexpected(error)
                chunks, request[STREAM_STATUS] = answer.failure(failure), failure.status
            await self._transfers.write(request, response, answer.encode(chunks, is_last=True))
        except ConnectionError:
            request[STREAM_STATUS] = HUNG_UP
        return response
