"""Who may use the server: the API key, and the defences against web pages that a user visits."""

import hmac
import ipaddress
from contextlib import suppress
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from aiohttp import web
from aiohttp.typedefs import Handler

from .errors import ApiError

_ANY = "*"


@dataclass(frozen=True)
class Access:
    """Without a key, any page in a browser could send requests to a port on the user's machine.

    The browser names that page in Origin, or in Host if the page has rebound its DNS name.
    """

    api_key: str | None = field(repr=False)
    origins: list[str]  # As `read_origin` gives them. Their pages also get CORS headers.
    hosts: list[str] | None  # As `read_host` gives them. None allows any.

    @web.middleware
    async def check(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if self.api_key is None:
            self._check_site(request)
        if request.method == "OPTIONS" and self._is_listed(request.headers.get("Origin")):
            asked = request.headers.get("Access-Control-Request-Headers", "")
            return web.Response(status=204, headers={"Access-Control-Allow-Headers": asked})
        if self.api_key is not None and request.path != "/health":
            _check_key(request, self.api_key)
        return await handler(request)

    async def add_cors_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        if self._is_listed(origin := request.headers.get("Origin")):
            response.headers.update({"Access-Control-Allow-Origin": str(origin), "Vary": "Origin"})

    def _is_listed(self, origin: str | None) -> bool:
        return origin is not None and bool({_ANY, origin.lower()} & {*self.origins})

    def _check_site(self, request: web.Request) -> None:
        host, origin = request.headers.get("Host"), request.headers.get("Origin")
        if host is not None and self.hosts is not None:
            name = _host_of(f"//{host}")
            if not (_is_loopback(name) or {_ANY, name} & {*self.hosts}):
                message = f"the host {host[:100]!r} is not allowed: see --allow-host"
                raise ApiError(403, message, code="host_not_allowed")
        if not (origin is None or _is_loopback(_host_of(origin)) or self._is_listed(origin)):
            message = f"the origin {origin[:100]!r} is not allowed: see --allow-origin"
            raise ApiError(403, message, code="origin_not_allowed")


def read_origin(text: str) -> str:
    """Gives the origin as a browser spells it."""
    origin = text.lower().removesuffix("/")
    scheme, _, rest = origin.partition("://")
    if origin not in (_ANY, "null") and (not _host_of(origin) or {"/", _ANY} & {*rest}):
        raise ValueError(f"--allow-origin is {text!r}: expected * or such as https://example.com")
    return origin.removesuffix({"http": ":80", "https": ":443"}.get(scheme, ""))


def read_host(text: str) -> str:
    """Gives the name without any port."""
    name = _host_of(f"//{text}")
    if not name or "/" in text or (_ANY in name and name != _ANY):
        raise ValueError(f"--allow-host is {text!r}: expected * or a name, such as example.com")
    return name


def _check_key(request: web.Request, api_key: str) -> None:
    scheme, _, key = request.headers.get("Authorization", "").partition(" ")
    keys = [key if scheme.lower() == "bearer" else "", request.headers.get("X-Api-Key", "")]
    if not any(each.isascii() and hmac.compare_digest(each, api_key) for each in keys):
        message = (
            "the API key is missing or wrong: expected Authorization: Bearer KEY, or x-api-key"
        )
        raise ApiError(401, message, code="invalid_api_key")


def _host_of(url: str) -> str:
    with suppress(ValueError):
        return (urlsplit(url).hostname or "").removesuffix(".")
    return ""


def _is_loopback(name: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(name).is_loopback
    return name == "localhost" or name.endswith(".localhost")
