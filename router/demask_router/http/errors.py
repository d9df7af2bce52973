"""Errors in OpenAI's shape."""

import re
from collections.abc import Sequence
from typing import Any

import grpc
from aiohttp import web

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


def status_of(error: DemaskError) -> int:
    if error.reason == Reason.UNKNOWN_URL and error.code == grpc.StatusCode.UNIMPLEMENTED:
        return 405
    return STATUS_BY_REASON.get(error.reason) or STATUS_BY_CODE.get(error.code, 500)


def body_of(error: DemaskError) -> dict[str, Any]:
    status = status_of(error)
    if status >= 500:
        kind = "server_error"
    elif status == 429:
        kind = "rate_limit_error"
    else:
        kind = "invalid_request_error"
    code = error.reason.lower()
    return {"error": {"message": error.message, "type": kind, "param": error.field, "code": code}}


def unknown_route(
    request: web.Request, routes: Sequence[web.RouteDef], *, wrong_method: bool
) -> DemaskError:
    """Lists the routes, with a hint if the caller's base URL seems to be wrong."""
    # A route's variable may have a pattern, as in {name:.+}, which says nothing to a caller.
    names = [re.sub(r":[^}]*}", "}", f"{route.method} {route.path}") for route in routes]
    paths = {route.path for route in routes}
    hint = ""
    if request.path.startswith("/v1/v1/"):
        hint = " The path has /v1 twice: remove one from the base URL."
    elif "/v1" + request.path in paths:
        hint = " The path lacks /v1: add it to the base URL."
    asked = f"{request.method:.20} {request.path!r:.200}"
    message = f"there is no route {asked}.{hint} The routes are {', '.join(names)}"
    code = grpc.StatusCode.UNIMPLEMENTED if wrong_method else grpc.StatusCode.NOT_FOUND
    return DemaskError(code, message, Reason.UNKNOWN_URL)
