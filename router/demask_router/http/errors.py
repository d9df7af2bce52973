"""Errors in OpenAI's shape, and in Anthropic's."""

from collections.abc import Sequence
from typing import Any

import grpc
from aiohttp import web
from typing_extensions import TypedDict

from demask.errors import DemaskError, Reason

STATUS_BY_REASON: dict[str, int] = {Reason.CALLER_TOO_SLOW: 408, Reason.REQUEST_TOO_LARGE: 413}
STATUS_BY_CODE = {
    grpc.StatusCode.INVALID_ARGUMENT: 400,
    grpc.StatusCode.UNAUTHENTICATED: 401,
    grpc.StatusCode.NOT_FOUND: 404,
    grpc.StatusCode.RESOURCE_EXHAUSTED: 429,
    grpc.StatusCode.UNAVAILABLE: 503,
    grpc.StatusCode.DEADLINE_EXCEEDED: 504,
}
ANTHROPIC_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
    504: "timeout_error",
}


class ErrorDetails(TypedDict):
    message: str
    type: str
    param: str | None
    code: str


class ErrorBody(TypedDict):
    error: ErrorDetails


def status_of(error: DemaskError) -> int:
    if error.reason == Reason.UNKNOWN_URL and error.code == grpc.StatusCode.UNIMPLEMENTED:
        return 405
    return STATUS_BY_REASON.get(error.reason) or STATUS_BY_CODE.get(error.code, 500)


def body_of(error: DemaskError) -> ErrorBody:
    status = status_of(error)
    if status >= 500:
        kind = "server_error"
    elif status == 429:
        kind = "rate_limit_error"
    else:
        kind = "invalid_request_error"
    code = error.reason.lower()
    return {"error": {"message": error.message, "type": kind, "param": error.field, "code": code}}


def anthropic_body_of(error: DemaskError) -> dict[str, Any]:
    details = body_of(error)["error"]
    details["type"] = ANTHROPIC_TYPES.get(status_of(error), details["type"])
    return {"type": "error", "error": details}


def unknown_route(
    request: web.Request, routes: Sequence[tuple[str, str]], *, wrong_method: bool
) -> DemaskError:
    """Lists the routes' methods and paths, with a hint if the caller's base URL seems wrong."""
    names = [f"{method} {path}" for method, path in routes]
    paths = {path for _, path in routes}
    hint = ""
    if request.path.startswith("/v1/v1/"):
        hint = " The path has /v1 twice: remove one from the base URL."
    elif "/v1" + request.path in paths:
        hint = " The path lacks /v1: add it to the base URL."
    asked = f"{request.method:.20} {request.path!r:.200}"
    message = f"there is no route {asked}.{hint} The routes are {', '.join(names)}"
    code = grpc.StatusCode.UNIMPLEMENTED if wrong_method else grpc.StatusCode.NOT_FOUND
    return DemaskError(code, message, Reason.UNKNOWN_URL)
