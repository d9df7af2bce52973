"""Lets pages from the origins of --cors-origin call the router from a browser."""

import re
from collections.abc import Sequence

from aiohttp import web

from demask_common.errors import StartupError

ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[^/\s*]+")
PREFLIGHT_SECONDS = 600  # for which a browser may keep our answer


class Cors:
    def __init__(self, origins: Sequence[str]) -> None:
        self._origins = {origin.lower().removesuffix("/") for origin in origins}
        for origin in self._origins:
            if not ORIGIN.fullmatch(origin):
                raise StartupError(
                    f"--cors-origin must be * or such as https://app.example.com, not {origin!r}"
                )

    def preflight(self, request: web.Request) -> web.Response | None:
        """The answer, if this is a browser's question from an allowed origin. It brings no key."""
        asks = request.method == "OPTIONS" and "Access-Control-Request-Method" in request.headers
        if not (asks and self._allows(request)):
            return None
        headers = {
            "Access-Control-Allow-Methods": "GET, POST",
            # The wildcard covers every header but this one.
            "Access-Control-Allow-Headers": "*, Authorization",
            "Access-Control-Max-Age": str(PREFLIGHT_SECONDS),
        }
        return web.Response(status=204, headers=headers)

    def add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        if self._origins:
            response.headers["Vary"] = "Origin"
        if self._allows(request):
            origin = "*" if "*" in self._origins else request.headers["Origin"]
            response.headers["Access-Control-Allow-Origin"] = origin
            response.headers["Access-Control-Expose-Headers"] = "x-request-id, Retry-After"

    def _allows(self, request: web.Request) -> bool:
        origin = request.headers.get("Origin")
        return origin is not None and not self._origins.isdisjoint(("*", origin))
