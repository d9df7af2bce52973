"""Ends a node when another is lost. A collective would wait for it for many minutes."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from demask.v1 import group_pb2 as pb
from demask_common.errors import FatalError
from demask_common.lifetime import first_of
from demask_shard.server.nodes.connection import Connection

BEAT_SECONDS = 0.25
MOST_FAILURE_CHARACTERS = 2000


class Heartbeats:
    """Node 0 exchanges them with every other node."""

    def __init__(self, timeout: float, on_draining: Callable[[], None]) -> None:
        self.is_draining = False
        self._timeout = timeout
        self._on_draining = on_draining
        self._connections: list[Connection] = []
        self._listeners: list[asyncio.Task[None]] = []
        self._loss: asyncio.Future[FatalError] = asyncio.get_running_loop().create_future()

    def add(self, node_rank: int, connection: Connection) -> None:
        self._connections.append(connection)
        self._listeners.append(asyncio.create_task(self._listen(node_rank, connection)))

    async def watch(self) -> NoReturn:
        """Raises FatalError once a node has failed, closed its connection or fallen silent."""
        await first_of(self._beat(), asyncio.shield(self._loss))
        raise self._loss.result()

    def close(self, failure: str = "") -> None:
        """Without a failure, the other nodes take this for an orderly end."""
        self._send(pb.Heartbeat(draining=not failure, failure=failure[:MOST_FAILURE_CHARACTERS]))
        for listener in self._listeners:
            listener.cancel()

    async def _beat(self) -> NoReturn:
        while True:
            self._send(pb.Heartbeat(draining=self.is_draining))
            await asyncio.sleep(BEAT_SECONDS)

    def _send(self, heartbeat: pb.Heartbeat) -> None:
        for connection in self._connections:
            with suppress(OSError):  # Its listener will tell.
                connection.send(heartbeat)

    async def _listen(self, node_rank: int, connection: Connection) -> None:
        try:
            while not (beat := await connection.receive(pb.Heartbeat, self._timeout)).failure:
                if beat.draining:
                    self._on_draining()
            cause = f"failed: {beat.failure}"
        except TimeoutError:
            cause = f"has been silent for {self._timeout:g} s (--node-timeout)"
        except OSError as error:
            cause = f"is gone: {error}"
        if not self._loss.done():
            self._loss.set_result(FatalError(f"node {node_rank} {cause}"))
