"""Messages between a front and its processes, over socket pairs that nothing else can reach.

This is also all that an engine is to the front: a process that answers Setup with Ready or a
StartupError, then takes Request, Cancel and SetProfiling, and keeps sending Report for as long as
it has work. The native engine also takes FlushCache, Install, Sleep and Wake, and answers each with
Done or a DemaskError. Pings travel apart; see `pulse`.
"""

import asyncio
import pickle
import select
import socket
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from demask.v1 import admin_pb2, shard_pb2
from demask_common.logs import LogOptions
from demask_shard.parallel.store import Store
from demask_shard.scheduling.messages import Load
from demask_shard.server.options import ShardConfig

LENGTH = struct.Struct("!I")


@dataclass(frozen=True)
class Setup:
    """The first message to each rank."""

    config: ShardConfig
    rank: int
    scratch: str  # a folder that the front removes; empty for a native engine of one rank
    peers: list[int]  # sockets: rank 0's to each other rank, or another's to rank 0
    store: Store | None = None  # where the ranks of several hosts meet


@dataclass(frozen=True)
class SetProfiling:
    on: bool


@dataclass(frozen=True)
class ProfilingSet:
    path: str = ""
    error: str = ""


@dataclass(frozen=True)
class Pause:
    """Rank 0 is about to be silent for a good reason."""

    seconds: float  # at most


@dataclass(frozen=True)
class Ready:
    description: shard_pb2.DescribeResponse
    tokenizer_files: dict[str, bytes]
    load: Load
    trained_block_length: int | None = None  # of a block-causal model
    served: bytes = b""  # a pickled `Served`, which only a process with torch can open


@dataclass(frozen=True)
class FlushCache:
    pass


@dataclass(frozen=True)
class Install:
    path: Path  # of a safetensors file


@dataclass(frozen=True)
class Sleep:
    pass


@dataclass(frozen=True)
class Wake:
    pass


Chore = Install | Sleep | Wake  # The engine must be idle for these.


@dataclass(frozen=True)
class Done:
    pass


@dataclass(frozen=True)
class StagerSetup:
    """The stager answers this with Done, and then each Stage with Staged or a DemaskError."""

    served: bytes  # as in Ready
    logs: LogOptions


@dataclass(frozen=True)
class Stage:
    request: admin_pb2.StageWeightsRequest
    path: Path  # of an empty file, which is to hold the update


@dataclass(frozen=True)
class Staged:
    digest: str
    transfer_seconds: float
    check_seconds: float


def frame(body: bytes) -> bytes:
    return LENGTH.pack(len(body)) + body


def encode(message: object) -> bytes:
    return frame(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))


async def receive_async(reader: asyncio.StreamReader) -> Any:
    """Raises EOFError once the other end has gone."""
    try:
        (size,) = LENGTH.unpack(await reader.readexactly(LENGTH.size))
        return pickle.loads(await reader.readexactly(size))
    except ConnectionError:
        raise EOFError from None


class BlockingLink:
    """The rank's end. Between two ranks, only the methods for bytes may be used."""

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._poller = select.poll()
        self._poller.register(self._socket, select.POLLIN)

    def send(self, message: object) -> None:
        self._socket.sendall(encode(message))

    def has_message(self, timeout: float | None = 0) -> bool:
        return bool(self._poller.poll(None if timeout is None else timeout * 1000))

    def receive(self) -> Any:
        return pickle.loads(self.receive_bytes())

    def send_bytes(self, body: bytes) -> None:
        self._socket.sendall(frame(body))

    def receive_bytes(self) -> bytes:
        (size,) = LENGTH.unpack(self._read(LENGTH.size))
        return self._read(size)

    def _read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            received = self._socket.recv(size - len(data), socket.MSG_WAITALL)
            if not received:
                raise EOFError
            data += received
        return data
