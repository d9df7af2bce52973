"""The HTTP port, with the same TLS, keys and limits as the gRPC one."""

import logging
import time
from weakref import WeakKeyDictionary

from aiohttp import web
from aiohttp.typedefs import Handler

from demask import DemaskError
from demask.channels import MAX_MESSAGE_BYTES
from demask_common.listener import ListenOptions
from demask_common.security import WRONG_KEY
from demask_common.sockets import join_address, listening_sockets
from demask_router.http.errors import ApiError
from demask_router.http.routes import Routes
from demask_router.router import Router

log = logging.getLogger(__name__)


class HttpFront:
    def __init__(self, router: Router, listen: ListenOptions) -> None:
        self._listen, self._keys = listen, listen.api_keys()
        self._connected_at: WeakKeyDictionary[object, float] = WeakKeyDictionary()
        application = web.Application(middlewares=[self._guard], client_max_size=MAX_MESSAGE_BYTES)
        application.add_routes(Routes(router).table())
        application.on_response_prepare.append(self._close_if_old)
        # This logger quotes malformed requests, keys and all.
        logging.getLogger("aiohttp.server").setLevel(logging.CRITICAL)
        # With handler_cancellation, a caller that hangs up cancels its handler, and so its work.
        self._runner = web.AppRunner(
            application, handler_cancellation=True, access_log=None, shutdown_timeout=0.3
        )

    async def start(self, port: int) -> None:
        host = self._listen.host
        await self._runner.setup()
        tls = self._listen.tls_context()
        for listening in listening_sockets(host, port):
            await web.SockSite(self._runner, listening, ssl_context=tls, backlog=4096).start()
        scheme = "https" if tls else "http"
        bound_port = self._runner.addresses[0][1]
        log.info("OpenAI API on %s://%s/v1", scheme, join_address(host, bound_port))

    async def close(self) -> None:
        if self._runner.server:
            await self._runner.cleanup()

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Checks the key, and gives every error OpenAI's shape."""
        self._connected_at.setdefault(request.task, time.monotonic())  # a connection has one task
        try:
            if not self._may_enter(request):
                raise ApiError(WRONG_KEY, status=401, code="invalid_api_key")
            return await handler(request)
        except ApiError as refusal:
            error = refusal
        except DemaskError as failure:
            error = ApiError.translate(failure, set())
        except web.HTTPException as refusal:
            error = ApiError(refusal.text or refusal.reason, status=refusal.status)
        except Exception:
            log.exception("an HTTP request failed")
            error = ApiError("internal error", status=500)
        headers = {"Retry-After": "1"} if error.status in (429, 503) else None
        return web.json_response(error.body(), status=error.status, headers=headers)

    def _may_enter(self, request: web.Request) -> bool:
        if self._keys is None or request.path == "/health":
            return True
        return self._keys.accept(request.headers.get("Authorization", ""))

    async def _close_if_old(self, request: web.Request, response: web.StreamResponse) -> None:
        limit = self._listen.max_connection_age
        now = time.monotonic()
        if limit and now - self._connected_at.get(request.task, now) > limit:
            response.force_close()
            response.headers["Connection"] = "close"
