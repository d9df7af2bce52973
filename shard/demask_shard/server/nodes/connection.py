"""Typed messages between two fronts, on a socket that a rank can take over afterwards."""

import asyncio
import socket
from typing import TypeVar

from google.protobuf.message import DecodeError, Message

from demask_shard.server.link import LENGTH, frame

M = TypeVar("M", bound=Message)
MOST_BYTES = 64 << 10  # A stranger must not make a front hold more.


class Connection:
    """It reads no further than a message's end. Any fault raises OSError."""

    def __init__(self, connected: socket.socket) -> None:
        self.socket = connected
        connected.setblocking(False)
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    @classmethod
    async def open(cls, host: str, port: int, timeout: float) -> "Connection":
        return cls(await asyncio.to_thread(socket.create_connection, (host, port), timeout))

    def send(self, message: Message) -> None:
        """The messages are small, so a full buffer means that the peer has long stopped reading."""
        self.socket.sendall(frame(message.SerializeToString()))

    async def receive(self, kind: type[M], timeout: float) -> M:
        async with asyncio.timeout(timeout):
            (size,) = LENGTH.unpack(await self._read(LENGTH.size))
            if size > MOST_BYTES:
                raise ConnectionError("it does not speak a shard's protocol")
            data = await self._read(size)
        try:
            return kind.FromString(data)
        except DecodeError:
            raise ConnectionError("it does not speak a shard's protocol") from None

    async def _read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            received = await asyncio.get_running_loop().sock_recv(self.socket, size - len(data))
            if not received:
                raise ConnectionError("its connection closed")
            data += received
        return data
