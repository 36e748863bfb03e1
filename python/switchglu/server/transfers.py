"""Reading a request's body and writing its events, without waiting for a client for ever."""

import asyncio
import sys

from aiohttp import web

from .errors import ApiError

# Before Python 3.12, `asyncio.wait_for` swallows a cancellation that comes as its wait ends, and
# that is how aiohttp reports a client that hangs up right after its body.
if sys.version_info >= (3, 11):
    from asyncio import timeout
else:
    from async_timeout import timeout

MAX_BODY_BYTES = 8 << 20
_BODY_SECONDS = 60


class Transfers:
    """An upload holds no place in the queue, but only the memory of the bytes that have come."""

    def __init__(self, max_bodies: int, stall_seconds: float) -> None:
        self._max_bytes = max_bodies * MAX_BODY_BYTES
        self._stall_seconds = stall_seconds
        self._held_bytes = 0

    async def read_body(self, request: web.Request) -> bytes:
        _check_size(request.content_length or 0)
        body = bytearray()
        try:
            async with timeout(_BODY_SECONDS):
                while chunk := await self._read_chunk(request):
                    body += chunk
                    self._held_bytes += len(chunk)
                    _check_size(len(body))
                    if self._held_bytes > self._max_bytes:
                        message = "the queue is full of uploads: try again later"
                        raise ApiError(429, message, code="queue_full")
        except asyncio.TimeoutError:
            raise ApiError(408, f"the body did not arrive in {_BODY_SECONDS} seconds") from None
        finally:
            self._held_bytes -= len(body)
        return bytes(body)

    async def _read_chunk(self, request: web.Request) -> bytes:
        try:
            async with timeout(self._stall_seconds):
                return await request.content.readany()
        except asyncio.TimeoutError:
            raise ApiError(408, f"the body stalled for {self._stall_seconds:g} seconds") from None
        except (web.RequestPayloadError, ConnectionError) as error:
            raise ApiError(400, f"the body cannot be read: {error}") from None

    async def write(self, request: web.Request, response: web.StreamResponse, data: bytes) -> None:
        """Hangs up on a client that has stopped reading, and then raises a `ConnectionError`."""
        try:
            async with timeout(self._stall_seconds):
                await response.write(data)
        except asyncio.TimeoutError:
            if request.transport is not None:
                request.transport.abort()
            raise ConnectionAbortedError from None


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        message = f"the body is too large: expected at most {MAX_BODY_BYTES} bytes"
        raise ApiError(413, message, code="request_too_large")
