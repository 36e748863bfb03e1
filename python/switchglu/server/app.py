"""The server's life."""

import asyncio
import signal
import socket
from collections.abc import Callable

from aiohttp import web

from .. import _core
from ..text import Prompter
from .access import Access
from .engine import Engine
from .errors import answer_errors
from .routes import Routes, Settings

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_FAREWELL_SECONDS = 1
_BACKLOG = 1024
_IDLE_SECONDS = 75
# Linux would grow this buffer to megabytes, which would hide a client that has stopped reading.
_SEND_BUFFER_BYTES = 32 << 10


def run(
    listener: socket.socket,
    batcher: _core.Batcher,
    prompter: Prompter,
    settings: Settings,
    access: Access,
    on_ready: Callable[[], None],
) -> None:
    """Serves on a bound socket until SIGINT or SIGTERM. A second signal ends the process."""

    async def main() -> None:
        engine = Engine(batcher)
        runner = web.AppRunner(
            _application(Routes(engine, prompter, settings), access),
            access_log=None,
            auto_decompress=False,
            handler_cancellation=True,
            keepalive_timeout=_IDLE_SECONDS,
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

    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
    asyncio.run(main())


def _application(routes: Routes, access: Access) -> web.Application:
    application = web.Application(middlewares=[answer_errors, access.check])
    application.on_response_prepare.append(access.add_cors_headers)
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
