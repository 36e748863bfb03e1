"""What each route does."""

import asyncio
import json
import time
from contextlib import suppress
from dataclasses import dataclass

from aiohttp import web

from .._model import token_ids
from ..text import Delta, Prompt, Prompter, PromptTooLongError, Reply, join
from .answers import Answer, ChatAnswer, Json
from .engine import Engine, Ticket
from .errors import ApiError, unexpected
from .parameters import Chat, read_parameters
from .transfers import Transfers


@dataclass(frozen=True)
class Settings:
    name: str
    places: int  # Requests that may be open at once, running or not.
    stall_seconds: float  # How long a client may leave its upload or its stream standing.


class Routes:
    def __init__(self, engine: Engine, prompter: Prompter, settings: Settings) -> None:
        self._engine = engine
        self._prompter = prompter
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

    async def chat(self, request: web.Request) -> web.StreamResponse:
        return await self._admit(request, is_chat=True)

    async def completions(self, request: web.Request) -> web.StreamResponse:
        return await self._admit(request, is_chat=False)

    async def _admit(self, request: web.Request, *, is_chat: bool) -> web.StreamResponse:
        """A request takes its place only once its body has come, so no stalled upload has one."""
        body = await self._transfers.read_body(request)
        if self._open >= self._settings.places:
            message = f"the queue is full, with {self._open} requests open: try again later"
            raise ApiError(429, message, code="queue_full")
        self._open += 1
        try:
            return await self._complete(request, body, is_chat)
        finally:
            self._open -= 1

    async def _complete(
        self, request: web.Request, body: bytes, is_chat: bool
    ) -> web.StreamResponse:
        asked = read_parameters(body, is_chat=is_chat)
        try:
            prompt = await asyncio.to_thread(self._encode, asked.prompt)
            reply = Reply(self._prompter.tokenizer, prompt, asked.stops, asked.sampling.ignore_eos)
            ticket = self._engine.submit(asked.sampling.request(prompt.ids))
        except PromptTooLongError as error:
            param = "messages" if is_chat else "prompt"
            raise ApiError(400, str(error), param=param, code="context_length_exceeded") from None
        except ValueError as error:
            raise ApiError(400, str(error)) from None

        # When a client disconnects, aiohttp cancels this task.
        try:
            kind = ChatAnswer if is_chat else Answer
            answer = kind(self._settings.name, len(prompt.ids), reply, asked.include_usage)
            if asked.stream:
                return await self._stream(request, ticket, reply, answer)
            pieces = []
            while reply.finish is None:
                pieces.append(await self._next_text(ticket, reply))
            return web.json_response(answer.response(join(*pieces)))
        finally:
            self._engine.release(ticket)

    def _encode(self, prompt: Chat | str | list[int]) -> Prompt:
        max_length = self._engine.batcher.max_length
        if isinstance(prompt, Chat):
            return self._prompter.chat(prompt.messages, prompt.variables, max_length)
        if isinstance(prompt, str):
            return self._prompter.raw(prompt, max_length)
        if len(prompt) >= max_length:
            raise PromptTooLongError(len(prompt), max_length)
        return Prompt(token_ids("prompt", prompt))

    async def _next_text(self, ticket: Ticket, reply: Reply) -> Delta:
        """Of all the tokens that have come, so that a loop that lags catches up."""
        pieces = []
        for token, finish in await ticket.take():
            pieces.append(reply.add(token, finish))
            if reply.finish is not None:
                self._engine.release(ticket)
                break
        return join(*pieces)

    async def _stream(
        self, request: web.Request, ticket: Ticket, reply: Reply, answer: Answer
    ) -> web.StreamResponse:
        headers = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
        response = web.StreamResponse(headers=headers)
        with suppress(ConnectionError):
            await response.prepare(request)
            chunks = answer.first_chunks()
            while reply.finish is None:
                if chunks:
                    await self._transfers.write(request, response, _events(chunks))
                try:
                    chunks = answer.chunks(await self._next_text(ticket, reply))
                except Exception as error:
                    # The status has been sent, so the error becomes the last event.
                    chunks = [(error if isinstance(error, ApiError) else unexpected(error)).body()]
                    break
            await self._transfers.write(request, response, _events(chunks) + b"data: [DONE]\n\n")
        return response


def _events(chunks: list[Json]) -> bytes:
    return "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks).encode()
