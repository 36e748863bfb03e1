"""Errors in OpenAI's shape, or in Anthropic's on its routes."""

import logging
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    def body(self) -> dict[str, Any]:
        kind = "rate_limit_error" if self.status == 429 else "invalid_request_error"
        return {
            "error": {
                "message": str(self),
                "type": "server_error" if self.status >= 500 else kind,
                "param": self.param,
                "code": self.code,
            }
        }

    def anthropic_body(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": str(self)}}


def unexpected(error: BaseException) -> ApiError:
    """The log gets the cause, which is not the client's business."""
    logging.getLogger("switchglu").error("a request failed", exc_info=error)
    return ApiError(500, "the server failed: its log has the cause")


@web.middleware
async def answer_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except ApiError as error:
        refusal, headers = error, _HEADERS.get(error.status)
    except web.HTTPException as error:
        refusal = ApiError(error.status, f"{request.method} {request.path}: {error.reason}")
        headers = {"Allow": error.headers["Allow"]} if "Allow" in error.headers else None
    except Exception as error:
        refusal, headers = unexpected(error), None
    body = refusal.anthropic_body() if request.path.startswith("/v1/messages") else refusal.body()
    return web.json_response(body, status=refusal.status, headers=headers)
