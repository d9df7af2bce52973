"""A server's ports.

They serve gRPC with health, reflection and keepalive, and optionally plain health and metrics.
"""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from prometheus_client import start_http_server

from demask.errors import DemaskError
from demask_common.errors import StartupError
from demask_common.metrics import Metrics
from demask_common.options import option
from demask_common.security import SecurityOptions

log = logging.getLogger(__name__)

Context = grpc.aio.ServicerContext[Any, Any]

MAX_MESSAGE_BYTES = 4 << 20
SERVER_OPTIONS = [
    ("grpc.so_reuseport", 0),  # or a second server would silently share the port
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.keepalive_time_ms", 30_000),  # finds callers that vanished without closing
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
class ListenOptions(SecurityOptions):
    host: str = option("127.0.0.1", "The address to listen on; 0.0.0.0 for all.")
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
    drain_timeout: float = option(
        30.0, "Seconds that requests get to finish after SIGTERM.", low=0, high=86400
    )


class Listener:
    """Health has two names.

    "" means ready to generate, and "liveness" that the process needs no restart.
    """

    def __init__(self, options: ListenOptions, service: str, metrics: Metrics) -> None:
        self._host, self._service = options.host, service
        self._health = health.aio.HealthServicer()
        keys = options.api_keys()
        server_options = list(SERVER_OPTIONS)
        if options.max_connection_age:
            milliseconds = int(1000 * options.max_connection_age)
            server_options.append(("grpc.max_connection_age_ms", milliseconds))
        self.server = grpc.aio.server(options=server_options, interceptors=[keys] if keys else None)
        reflection.enable_server_reflection(
            [service, health.SERVICE_NAME, reflection.SERVICE_NAME], self.server
        )
        self._servers: list[grpc.aio.Server] = []
        self.address = self._bind(self.server, options.port, options.grpc_credentials())
        if options.health_port is not None:
            health_server = grpc.aio.server(options=SERVER_OPTIONS)
            health_address = self._bind(health_server, options.health_port)
            log.info("plain health checks on %s", health_address)
        if options.metrics_port is not None:
            probe_port(options.host, options.metrics_port)
            http_server, _ = start_http_server(
                options.metrics_port, options.host.strip("[]"), metrics.registry
            )
            log.info(
                "metrics on http://%s/metrics", join_address(options.host, http_server.server_port)
            )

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
        probe_port(self._host, port)
        address = join_address(self._host, port)
        try:
            if credentials:
                bound_port = server.add_secure_port(address, credentials)
            else:
                bound_port = server.add_insecure_port(address)
        except RuntimeError as error:
            raise StartupError(f"cannot listen on {address}: {error}") from None
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        self._servers.append(server)
        return join_address(self._host, bound_port)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host and not host.startswith("[") else f"{host}:{port}"


def probe_port(host: str, port: int) -> None:
    """gRPC would report a busy port in a page of C++ log, and omit the reason from its error."""
    try:
        family, *_, address = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)[0]
        socket.create_server(address, family=family).close()
    except (OSError, UnicodeError) as error:
        reason = str(getattr(error, "strerror", None) or error).split(" (while")[0]
        raise StartupError(f"cannot listen on {join_address(host, port)}: {reason}") from None


@asynccontextmanager
async def reporting_errors(context: Context) -> AsyncIterator[None]:
    """Ends the call with the status of any DemaskError."""
    try:
        yield
    except DemaskError as error:
        await context.abort(error.code, error.message)
