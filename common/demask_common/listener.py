"""A gRPC server with what both of ours need: a port of its own, health, reflection, keepalive and draining."""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from demask.errors import DemaskError
from demask_common.errors import StartupError
from demask_common.options import option

Context = grpc.aio.ServicerContext[Any, Any]

MAX_MESSAGE_BYTES = 4 << 20
SERVER_OPTIONS = [
    ("grpc.so_reuseport", 0),  # or a second server would silently share the port
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.keepalive_time_ms", 30_000),  # finds callers that vanished without closing
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 100),  # by default, a quiet caller that pings is thrown out
]


@dataclass(frozen=True, kw_only=True)
class ListenOptions:
    host: str = option("127.0.0.1", "The address to listen on; 0.0.0.0 for all.")
    port: int = option(50051, "The gRPC port; 0 picks a free one.", low=0, high=65535)
    drain_timeout: float = option(30.0, "Seconds that requests get to finish after SIGTERM.", low=0, high=86400)


class Listener:
    """Health has two names: "" means ready to generate, and "liveness" that the process needs no restart."""

    def __init__(self, options: ListenOptions, service: str) -> None:
        self.server = grpc.aio.server(options=SERVER_OPTIONS)
        self._service = service
        self._health = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self.server)
        reflection.enable_server_reflection([service, health.SERVICE_NAME, reflection.SERVICE_NAME], self.server)
        _probe_port(options.host, options.port)
        try:
            port = self.server.add_insecure_port(join_address(options.host, options.port))
        except RuntimeError as error:
            raise StartupError(f"cannot listen on {join_address(options.host, options.port)}: {error}") from None
        self.address = join_address(options.host, port)

    async def start(self) -> None:
        await self._health.set("liveness", health_pb2.HealthCheckResponse.SERVING)
        await self.set_ready(False)
        await self.server.start()

    async def set_ready(self, ready: bool) -> None:
        status = health_pb2.HealthCheckResponse.SERVING if ready else health_pb2.HealthCheckResponse.NOT_SERVING
        for name in ("", self._service):
            await self._health.set(name, status)

    async def close(self) -> None:
        await self.server.stop(grace=0.3)  # for last messages that are already on their way
        # gRPC has only asked the remaining handlers to end, and logs a traceback for any that the loop's exit cuts off.
        await asyncio.sleep(0.05)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host and not host.startswith("[") else f"{host}:{port}"


def _probe_port(host: str, port: int) -> None:
    """gRPC would report a busy port in a page of C++ log, and without the reason in its exception."""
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
