"""Updates between their arrival and their installation, as the front process keeps them."""

import asyncio
import logging
import os
import secrets
import threading
from pathlib import Path

import grpc

from demask.errors import DemaskError, Reason
from demask.v1 import admin_pb2 as pb
from demask_common.errors import FatalError
from demask_shard.server.launch import LinkedProcess
from demask_shard.server.link import Stage, Staged, StagerSetup

log = logging.getLogger(__name__)

STAGER = "demask_shard.server.stager"


class MemoryFile:
    """A file that the shard's other processes can open. It lasts while any handle is open."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self.path = Path(f"/proc/{os.getpid()}/fd/{descriptor}")

    @classmethod
    def empty(cls) -> "MemoryFile":
        """Unlike a file in /dev/shm, it needs no mount and cannot outlive the shard."""
        return cls(os.memfd_create("demask-update"))

    def duplicate(self) -> "MemoryFile":
        return MemoryFile(os.dup(self._descriptor))

    def close(self) -> None:
        """Freeing 32 GB takes seconds, during which the front must go on answering."""
        threading.Thread(target=os.close, args=[self._descriptor], daemon=True).start()


class StagedUpdate:
    def __init__(self, file: MemoryFile, staged: Staged, version: str) -> None:
        self.file = file
        self.digest = staged.digest
        self.version = version or staged.digest[:12]
        self.installed = asyncio.Event()
        self.response = pb.StageWeightsResponse(
            ticket=secrets.token_hex(),
            digest=staged.digest,
            transfer_seconds=staged.transfer_seconds,
            check_seconds=staged.check_seconds,
        )


class Stager:
    """Its process starts with the first update, and stays for later ones."""

    def __init__(self) -> None:
        self._process: LinkedProcess | None = None
        self._starting: asyncio.Task[None] | None = None

    async def stage(
        self, request: pb.StageWeightsRequest, file: MemoryFile, setup: StagerSetup
    ) -> StagedUpdate:
        try:
            process = await self._live_process(setup)
            result = await self._exchange(process, Stage(request, file.path))
        except FatalError as error:
            self.kill()
            message = f"{error}, and the old weights go on serving; see the shard's log"
            raise DemaskError(
                grpc.StatusCode.UNAVAILABLE, message, Reason.TRANSFER_FAILED
            ) from None
        if isinstance(result, DemaskError):
            raise result
        return StagedUpdate(file, result, request.update.version)

    def kill(self) -> None:
        if self._process:
            self._process.kill()
            self._process.process.wait()
            self._process = None

    async def _exchange(self, process: LinkedProcess, order: Stage) -> Staged | DemaskError:
        process.send(order)
        try:
            result: Staged | DemaskError = await process.receive()
            return result
        except asyncio.CancelledError:
            log.warning("an update was given up before it had been checked")
            self.kill()  # Nothing else would stop a transfer.
            raise

    async def _live_process(self, setup: StagerSetup) -> LinkedProcess:
        if self._process is None or self._process.process.poll() is not None:
            self.kill()
            self._process = LinkedProcess("the process that reads updates", STAGER, os.environ)
            self._starting = asyncio.create_task(_start(self._process, setup))
        assert self._starting
        # A start outlives its caller, or calls with short timeouts would never see one finish.
        await asyncio.shield(self._starting)
        return self._process


async def _start(process: LinkedProcess, setup: StagerSetup) -> None:
    await process.connect()
    process.send(setup)
    await process.receive()
