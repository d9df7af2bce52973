"""The HTTP port, with the same TLS, keys and limits as the gRPC one."""

import asyncio
import logging
import math
import re
import socket
import uuid

import grpc
from aiohttp import web
from aiohttp.typedefs import Handler

from demask.channels import MAX_MESSAGE_BYTES
from demask.errors import DemaskError, Reason, invalid
from demask_common.errors import caller_too_slow
from demask_common.listener import ListenOptions
from demask_common.metrics import RequestRecord
from demask_common.security import Credentials
from demask_common.sockets import join_address, listening_sockets
from demask_common.tenants import UNNAMED, Tenant
from demask_common.tracing import Tracer
from demask_router.call import Caller
from demask_router.http.connection import Connection
from demask_router.http.cors import Cors
from demask_router.http.errors import anthropic_body_of, body_of, status_of, unknown_route
from demask_router.http.keys import CALLER, RECORDED, REQUEST_ID
from demask_router.http.playground import Playground
from demask_router.http.routes import Routes
from demask_router.router import Router

log = logging.getLogger(__name__)

# The loop's own limit on closing TLS would cut off a slow reader's last reply. Connection ends one
# that makes no progress.
TLS_SHUTDOWN_SECONDS = 86400
# With a dialect's prefix and a choice's number, it fits the 64 characters that a shard logs.
PLAIN_ID = re.compile(r"[A-Za-z0-9_.:-]{1,48}")
TRACE_HEADERS = ("traceparent", "tracestate")


class HttpFront:
    def __init__(
        self, router: Router, listen: ListenOptions, credentials: Credentials, tracer: Tracer
    ) -> None:
        self._router = router
        self._listen = listen
        self._credentials = credentials
        self._tracer = tracer
        self._cors = Cors(router.options.cors_origin)
        endpoints = Routes(router).endpoints()
        self._routes = [(each.method, each.public_path) for each in endpoints]
        self._sockets: list[socket.socket] = []
        self._acceptors: list[asyncio.Server] = []
        application = web.Application(middlewares=[self._guard], client_max_size=MAX_MESSAGE_BYTES)
        application.add_routes(web.route(x.method, x.path, x.handler) for x in endpoints)
        self._keyless_paths = {"/health"}
        if router.options.playground:
            playground = Playground(router)
            application.add_routes(playground.routes())
            self._keyless_paths |= playground.files.keys()  # The page is where a key is typed in.
        application.on_response_prepare.append(self._add_headers)
        # This logger quotes malformed requests, keys and all.
        logging.getLogger("aiohttp.server").setLevel(logging.CRITICAL)
        # With handler_cancellation, a caller that hangs up cancels its handler, and so its work.
        self._runner = web.AppRunner(application, handler_cancellation=True, shutdown_timeout=0.3)

    async def start(self, port: int) -> None:
        host = self._listen.host
        await self._runner.setup()
        self._sockets = listening_sockets(host, port)
        await self._accept()
        self._credentials.after_reload.append(self._accept)
        scheme = "https" if self._credentials.tls_context else "http"
        bound_port = self._sockets[0].getsockname()[1]
        url = f"{scheme}://{join_address(host, bound_port)}"
        log.info("OpenAI API on %s/v1", url)
        if self._router.options.playground:
            log.info("playground on %s/", url)

    async def close(self) -> None:
        for acceptor in self._acceptors:
            acceptor.close()
        while self._sockets:
            self._sockets.pop().close()
        if self._runner.server:
            await self._runner.cleanup()

    async def _accept(self) -> None:
        """Accepts connections with the current certificates. Open connections are left alone."""
        loop = asyncio.get_running_loop()
        tls = self._credentials.tls_context
        previous = list(self._acceptors)
        for listening in self._sockets:
            acceptor = await loop.create_server(
                self._new_connection,
                sock=listening.dup(),
                backlog=4096,
                ssl=tls,
                ssl_handshake_timeout=self._listen.caller_timeout if tls else None,
                ssl_shutdown_timeout=TLS_SHUTDOWN_SECONDS if tls else None,
            )
            self._acceptors.append(acceptor)
        for acceptor in previous:
            acceptor.close()
            self._acceptors.remove(acceptor)

    def _new_connection(self) -> Connection:
        assert self._runner.server
        return Connection(self._runner.server, self._listen.caller_timeout, self._refuse_malformed)

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Checks the key, reads the body, and gives every error its dialect's shape."""
        request[REQUEST_ID] = _request_id(request)
        _connection_of(request).serving = True
        try:
            if (preflight := self._cors.preflight(request)) is not None:
                return preflight
            tenant = self._tenant_of(request)
            if request.match_info.http_exception:
                raise request.match_info.http_exception
            if request.method != "POST":
                return await handler(request)
            with self._tracer.begin(f"POST {request.path}", _trace_headers(request)) as span:
                request[CALLER] = Caller(tenant, span)
                await self._read_body(request)
                return await handler(request)
        except DemaskError as error:
            return self._refuse(request, error)
        except web.HTTPNotFound:
            return self._refuse(request, unknown_route(request, self._routes, wrong_method=False))
        except web.HTTPMethodNotAllowed as refusal:
            wrong_method = unknown_route(request, self._routes, wrong_method=True)
            response = self._refuse(request, wrong_method)
            response.headers["Allow"] = refusal.headers["Allow"]
            return response
        except Exception:
            log.exception("an HTTP request failed")
            return self._refuse(request, DemaskError(grpc.StatusCode.INTERNAL, "internal error"))

    def _tenant_of(self, request: web.Request) -> Tenant:
        """Raises if the request needs a key and has no right one."""
        if request.path in self._keyless_paths:
            return UNNAMED
        anthropic_form = "Bearer " + request.headers.get("x-api-key", "")
        return self._credentials.tenant_of(anthropic_form, request.headers.get("Authorization", ""))

    async def _read_body(self, request: web.Request) -> None:
        """aiohttp keeps the body, so a route's own `request.read()` returns at once."""
        if (request.content_length or 0) > MAX_MESSAGE_BYTES:
            raise _too_large()
        timeout = self._listen.caller_timeout
        try:
            with self._router.admitting(request[CALLER]):
                async with asyncio.timeout(timeout):
                    await request.read()
        except TimeoutError:
            raise caller_too_slow("the body did not arrive", timeout) from None
        except web.HTTPRequestEntityTooLarge:
            raise _too_large() from None
        except web.RequestPayloadError:
            message = "the body does not match its Content-Encoding or Transfer-Encoding"
            raise invalid(message, None) from None

    def _refuse(self, request: web.BaseRequest, error: DemaskError) -> web.Response:
        if not request.get(RECORDED):
            request_id, caller = request[REQUEST_ID], request.get(CALLER)
            record = caller.record(request_id) if caller else RequestRecord(request_id)
            self._router.metrics.record_refusal(record, error, path=request.path)
        is_anthropic = request.path.startswith("/v1/messages")
        body = anthropic_body_of(error) if is_anthropic else body_of(error)
        response = web.json_response(body, status=status_of(error))
        response.headers["x-request-id"] = request[REQUEST_ID]
        if response.status in (429, 503):
            response.headers["Retry-After"] = str(math.ceil(error.retry_after or 1))
        if not request.content.is_eof():
            # From now on the connection drops what arrives, without inflating it.
            request.protocol.close()
            response.force_close()
        return response

    def _refuse_malformed(self, request: web.BaseRequest) -> web.Response:
        request[REQUEST_ID] = uuid.uuid4().hex
        message = (
            "the request is not valid HTTP/1.1, or has a header that is too long or not supported; "
            "gRPC is served on --port"
        )
        response = self._refuse(request, invalid(message, None))
        response.force_close()
        return response

    async def _add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        response.headers["x-request-id"] = request[REQUEST_ID]
        self._cors.add_headers(request, response)
        limit = self._listen.max_connection_age
        if limit and _connection_of(request).age > limit:
            response.force_close()
            response.headers["Connection"] = "close"


def _request_id(request: web.Request) -> str:
    """A caller or a proxy may choose it, and so find the request in our logs."""
    given = request.headers.get("x-request-id", "")
    return given if PLAIN_ID.fullmatch(given) else uuid.uuid4().hex


def _trace_headers(request: web.Request) -> dict[str, str]:
    return {name: request.headers[name] for name in TRACE_HEADERS if name in request.headers}


def _connection_of(request: web.Request) -> Connection:
    assert isinstance(request.protocol, Connection)
    return request.protocol


def _too_large() -> DemaskError:
    message = f"the body is larger than the limit of {MAX_MESSAGE_BYTES} bytes"
    return invalid(message, None, Reason.REQUEST_TOO_LARGE)
