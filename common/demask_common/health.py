"""gRPC's standard health service.

grpcio-health-checking has one too, but there the first watcher to leave silences the others. The
releases that mend this need protobuf 7, which cannot be installed beside SGLang 0.5.17.
"""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthServicer


class HealthService(HealthServicer):  # type: ignore[misc]  # grpc_health has no types
    def __init__(self) -> None:
        self._statuses: dict[str, int] = {}  # by service name
        self._changed = asyncio.Event()
        self._shutting_down = False

    async def set(self, service: str, status: int) -> None:
        if self._shutting_down:
            return
        self._statuses[service] = status
        self._changed.set()
        self._changed = asyncio.Event()

    async def enter_graceful_shutdown(self) -> None:
        """Every service reports NOT_SERVING from now on."""
        for service in self._statuses:
            await self.set(service, HealthCheckResponse.NOT_SERVING)
        self._shutting_down = True

    async def Check(
        self, request: HealthCheckRequest, context: grpc.aio.ServicerContext[Any, Any]
    ) -> HealthCheckResponse:
        if request.service not in self._statuses:
            await context.abort(grpc.StatusCode.NOT_FOUND, "no service has that name")
        return HealthCheckResponse(status=self._statuses[request.service])

    async def List(self, request: Any, context: grpc.aio.ServicerContext[Any, Any]) -> None:
        """Only newer stubs have this call, and their default for it logs a traceback."""
        await context.abort(grpc.StatusCode.UNIMPLEMENTED, "ask for one service, with Check")

    async def Watch(
        self, request: HealthCheckRequest, context: grpc.aio.ServicerContext[Any, Any]
    ) -> AsyncIterator[HealthCheckResponse]:
        sent = None
        while True:
            # The event is taken before sending, so that a change during the send is not missed.
            changed = self._changed
            status = self._statuses.get(request.service, HealthCheckResponse.SERVICE_UNKNOWN)
            if status != sent:
                yield HealthCheckResponse(status=status)
                sent = status
            await changed.wait()
