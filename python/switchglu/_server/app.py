"""The server's life, and who may use it."""

import asyncio
import hmac
import signal
import socket
from collections.abc import Callable

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from .. import _core
from .._text import Prompter
from .engine import Engine
from .errors import ApiError, answer_errors
from .routes import MAX_BODY_BYTES, Routes, Settings

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_FAREWELL_SECONDS = 1
_BACKLOG = 1024


def run(
    listener: socket.socket,
    batcher: _core.Batcher,
    prompter: Prompter,
    settings: Settings,
    on_ready: Callable[[], None],
) -> None:
    """Serves on a bound socket until SIGINT or SIGTERM. A second signal ends the process."""

    async def main() -> None:
        engine = Engine(batcher)
        runner = web.AppRunner(
            _application(Routes(engine, prompter, settings), settings.api_key),
            access_log=None,
            auto_decompress=False,
            handler_cancellation=True,
            shutdown_timeout=_FAREWELL_SECONDS,
        )
        try:
            await runner.setup()
            stopped = _hear_signal()
            await web.SockSite(runner, listener, backlog=_BACKLOG).start()
            on_ready()
            await stopped.wait()
        finally:
            await engine.close()
            await runner.cleanup()

    asyncio.run(main())


def _application(routes: Routes, api_key: str | None) -> web.Application:
    middlewares = [answer_errors] if api_key is None else [answer_errors, _require(api_key)]
    application = web.Application(middlewares=middlewares, client_max_size=MAX_BODY_BYTES)
    application.add_routes(
        [
            web.get("/health", routes.health),
            web.get("/v1/models", routes.models),
            web.get("/v1/models/{name:.+}", routes.model),
            web.post("/v1/chat/completions", routes.chat),
            web.post("/v1/completions", routes.completions),
        ]
    )
    return application


def _require(api_key: str) -> Middleware:
    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        scheme, _, key = request.headers.get("Authorization", "").partition(" ")
        is_right = (
            scheme.lower() == "bearer" and key.isascii() and hmac.compare_digest(key, api_key)
        )
        if not is_right and request.path != "/health":
            message = "the API key is missing or wrong: expected Authorization: Bearer KEY"
            raise ApiError(401, message, code="invalid_api_key")
        return await handler(request)

    return check


def _hear_signal() -> asyncio.Event:
    loop, heard = asyncio.get_running_loop(), asyncio.Event()

    def hear() -> None:
        heard.set()
        for number in _SIGNALS:
            loop.remove_signal_handler(number)
            signal.signal(number, signal.SIG_DFL)

    for number in _SIGNALS:
        loop.add_signal_handler(number, hear)
    return heard
