"""The server's life."""

import asyncio
import signal
import socket
from collections.abc import Callable

from aiohttp import web

from .. import _core
from ..text import Prompter
from ..text.guide import Guides
from . import apis
from .access import Access
from .engine import Engine
from .errors import answer_errors
from .monitor import Monitor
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
    guides: Guides,
    settings: Settings,
    access: Access,
    on_ready: Callable[[], None],
) -> None:
    """Serves on a bound socket until SIGINT or SIGTERM. A second signal ends the process."""

    async def main() -> None:
        engine, monitor = Engine(batcher), Monitor(batcher)
        runner = web.AppRunner(
            application(Routes(engine, prompter, guides, settings), access, monitor),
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
            monitor.close()

    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
    asyncio.run(main())


def application(routes: Routes, access: Access, monitor: Monitor) -> web.Application:
    app = web.Application(middlewares=[monitor.watch, answer_errors, access.check])
    app.on_response_prepare.append(access.add_cors_headers)
    app.add_routes(
        [
            web.get("/health", routes.health),
            web.get("/v1/models", routes.models),
            web.get("/v1/models/{name:.+}", routes.model),
            web.get("/metrics", monitor.metrics),
            web.post("/tokenize", routes.tokenize),
            web.post("/v1/chat/completions", routes.generating(apis.chat.read)),
            web.post("/v1/completions", routes.generating(apis.completions.read)),
            web.post("/v1/responses", routes.generating(apis.responses.read)),
            web.post("/v1/messages", routes.generating(apis.messages.read)),
            web.post("/v1/messages/count_tokens", routes.count_tokens),
        ]
    )
    return app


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
