"""A server's ports.

They serve gRPC with health, reflection and keepalive, and optionally plain health and metrics.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from demask.channels import MAX_MESSAGE_BYTES
from demask.errors import DemaskError
from demask_common.errors import ExitReason, StartupError
from demask_common.health import HealthService
from demask_common.interceptor import Context as Context
from demask_common.interceptor import Interceptor, abort
from demask_common.metrics import Metrics
from demask_common.metrics_port import serve_metrics
from demask_common.options import option
from demask_common.security import Credentials, SecurityOptions
from demask_common.sockets import ip_of, listening_sockets
from demask_common.sockets import join_address as join_address
from demask_common.tracing import TraceOptions

log = logging.getLogger(__name__)

SERVER_OPTIONS = [
    ("grpc.so_reuseport", 0),  # or a second server would silently share the port
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
    # By default, a quiet caller that pings is thrown out.
    ("grpc.http2.min_ping_interval_without_data_ms", 100),
    # By default a burst of over 1,000 calls has some cancelled at random, before our own limits can
    # refuse them.
    ("grpc.server.max_pending_requests", 20_000),
    ("grpc.server.max_pending_requests_hard_limit", 30_000),
]


@dataclass(frozen=True, kw_only=True)
class ListenOptions(SecurityOptions, TraceOptions):
    host: str = option("127.0.0.1", "The address to listen on; 0.0.0.0 or :: for all.")
    port: int = option(50051, "The gRPC port; 0 picks a free one.", low=0, high=65535)
    health_port: int | None = option(
        None, "A port with health alone and no TLS, for probes.", low=0, high=65535
    )
    metrics_port: int | None = option(
        None, "A port for Prometheus metrics over HTTP.", low=0, high=65535
    )
    max_connection_age: float | None = option(
        None,
        "Seconds after which callers are asked to reconnect, which spreads them. Calls run on.",
        low=1,
        high=1e6,
    )
    caller_timeout: float = option(
        30.0,
        "Seconds that a caller gets to connect, to send a request, or to read more of a reply.",
        low=0.5,
        high=86400,
    )
    drain_timeout: float = option(
        30.0, "Seconds that requests get to finish after SIGTERM.", low=0, high=86400
    )


class Listener:
    """Health has two names.

    "" means ready to generate, and "liveness" that the process needs no restart.
    `is_relayed` tells whether a request comes from a router, which limits its own caller's time.
    """

    def __init__(
        self,
        options: ListenOptions,
        service: str,
        metrics: Metrics,
        is_relayed: Callable[[Any], bool] = lambda request: False,
        tenant_file: str | None = None,
    ) -> None:
        self._host, self._service = options.host, service
        self._health = HealthService()
        self.credentials = Credentials(options, tenant_file)
        stale = metrics.gauge(
            "stale_credentials", "1 while a changed key or certificate file is bad"
        )
        stale.set_function(lambda: self.credentials.are_stale)
        timeout = options.caller_timeout
        interceptor = Interceptor(self.credentials, metrics, timeout, is_relayed)
        common_options = SERVER_OPTIONS + _timeout_options(timeout)
        server_options = list(common_options)
        if options.max_connection_age:
            milliseconds = int(1000 * options.max_connection_age)
            server_options.append(("grpc.max_connection_age_ms", milliseconds))
        self.server = grpc.aio.server(options=server_options, interceptors=[interceptor])
        services = [service, health.SERVICE_NAME, reflection.SERVICE_NAME]
        if self.credentials.admin_keys:
            services.append("demask.v1.Admin")
        reflection.enable_server_reflection(services, self.server)
        self._servers: list[grpc.aio.Server] = []
        self.address = self._bind(self.server, options.port, self.credentials.for_grpc())
        if options.health_port is not None:
            keyless = Interceptor(Credentials(SecurityOptions()), metrics, timeout, is_relayed)
            health_server = grpc.aio.server(options=common_options, interceptors=[keyless])
            health_address = self._bind(health_server, options.health_port)
            log.info("plain health checks on %s", health_address)
        if options.metrics_port is not None:
            sockets = listening_sockets(options.host, options.metrics_port)
            for listening in sockets:
                serve_metrics(listening, metrics, timeout)
            metrics_address = join_address(options.host, sockets[0].getsockname()[1])
            log.info("metrics on http://%s/metrics", metrics_address)

    async def start(self) -> None:
        await self._health.set("liveness", health_pb2.HealthCheckResponse.SERVING)
        await self.set_ready(False)
        for server in self._servers:
            await server.start()

    async def set_ready(self, ready: bool) -> None:
        response = health_pb2.HealthCheckResponse
        status = response.SERVING if ready else response.NOT_SERVING
        for name in ("", self._service):
            await self._health.set(name, status)

    async def close(self) -> None:
        await self._health.enter_graceful_shutdown()
        # The grace period is for messages on their way.
        await asyncio.gather(*(server.stop(grace=0.3) for server in self._servers))
        # gRPC has only asked the remaining handlers to end, and logs a traceback for any that the
        # loop's exit cuts off.
        await asyncio.sleep(0.05)

    def _bind(
        self, server: grpc.aio.Server, port: int, credentials: grpc.ServerCredentials | None = None
    ) -> str:
        for ip in probe_port(self._host, port):
            address = join_address(ip, port)
            try:
                if credentials:
                    port = server.add_secure_port(address, credentials)
                else:
                    port = server.add_insecure_port(address)
            except RuntimeError as error:
                raise StartupError(
                    f"cannot listen on {address}: {error}", reason=ExitReason.CANNOT_LISTEN
                ) from None
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        self._servers.append(server)
        return join_address(self._host, port)


def _timeout_options(caller_timeout: float) -> list[tuple[str, int]]:
    milliseconds = int(1000 * caller_timeout)
    return [
        ("grpc.server_handshake_timeout_ms", milliseconds),
        # Pings find callers that vanished without closing. Their answers also bring word of what
        # a slow reader has read, which its library would otherwise save up.
        ("grpc.keepalive_time_ms", min(milliseconds // 4, 30_000)),
        # A short timeout must not drop a router that is merely busy, with all its calls.
        ("grpc.keepalive_timeout_ms", max(milliseconds, 20_000)),
        ("grpc.http2.ping_timeout_ms", max(milliseconds, 20_000)),
    ]


def probe_port(host: str, port: int) -> list[str]:
    """Returns the host's IP addresses, having checked that the port is free on them.

    gRPC would report a busy port in a page of C++ log, and omit the reason from its error.
    """
    ips = []
    for listening in listening_sockets(host, port):
        with listening:
            ips.append(ip_of(listening.getsockname()))
    return ips


@asynccontextmanager
async def reporting_errors(context: Context) -> AsyncIterator[None]:
    """Ends the call with the status of any DemaskError."""
    try:
        yield
    except DemaskError as error:
        await abort(context, error)
