"""The Admin and ShardAdmin services of a shard."""

import asyncio
import hashlib
import logging
import time
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager, closing
from copy import deepcopy
from dataclasses import replace
from typing import TypeVar

import grpc

from demask.errors import DemaskError, Reason, invalid
from demask.v1 import admin_pb2 as pb
from demask.v1.admin_pb2_grpc import AdminServicer, ShardAdminServicer
from demask_common.checks import refuse_unknown_fields
from demask_common.listener import Context, reporting_errors
from demask_common.updates import check_update, update_number_after
from demask_shard.server.engine_process import EngineProcess
from demask_shard.server.link import FlushCache, Install, Ready, Sleep, StagerSetup, Wake
from demask_shard.server.options import ShardConfig
from demask_shard.server.service import ShardService
from demask_shard.server.staging import MemoryFile, StagedUpdate, Stager

log = logging.getLogger(__name__)

T = TypeVar("T")
# An update that was just cancelled may not have been dropped yet, so the next waits a little.
TURN_SECONDS = 3


class AdminService(AdminServicer, ShardAdminServicer):
    def __init__(self, service: ShardService, engine: EngineProcess, config: ShardConfig) -> None:
        self.stager = Stager()
        self._service = service
        self._gate = service.gate
        self._engine = engine
        self._config = config
        self._update_turn = asyncio.Lock()
        self._staged: StagedUpdate | None = None
        self._file_for_waking: MemoryFile | None = None  # an update that came during a sleep

    async def UpdateWeights(
        self, request: pb.UpdateWeightsRequest, context: Context
    ) -> pb.UpdateWeightsResponse:
        async with reporting_errors(context):
            self._serving(request.model)
            alone = pb.StageWeightsRequest(update=request, rank=1, world_size=2)
            async with self._staging(alone) as staged:
                number = update_number_after(self._serving().description.update_number)
                installed = await self._install(staged, number)
            return pb.UpdateWeightsResponse(
                version=installed.version,
                transfer_seconds=staged.response.transfer_seconds,
                check_seconds=staged.response.check_seconds,
                install_seconds=installed.install_seconds,
            )

    async def StageWeights(self, request: pb.StageWeightsRequest, context: Context) -> None:  # type: ignore[override]
        async with reporting_errors(context), self._staging(request) as staged:
            await context.write(staged.response)
            await staged.installed.wait()

    async def InstallWeights(
        self, request: pb.InstallWeightsRequest, context: Context
    ) -> pb.InstallWeightsResponse:
        async with reporting_errors(context):
            refuse_unknown_fields(request)
            if self._staged is None or self._staged.response.ticket != request.ticket:
                raise _not_staged()
            return await self._install(self._staged, request.update_number)

    async def Sleep(self, request: pb.SleepRequest, context: Context) -> pb.SleepResponse:
        async with reporting_errors(context):
            refuse_unknown_fields(request)
            self._serving(request.model)
            async with self._gate.pause():
                if not self._gate.is_asleep:
                    await _uncancellable(self._fall_asleep())
            return pb.SleepResponse()

    async def Wake(self, request: pb.WakeRequest, context: Context) -> pb.WakeResponse:
        async with reporting_errors(context):
            refuse_unknown_fields(request)
            self._serving(request.model)
            if self._gate.is_asleep or self._gate.is_paused:  # A pause may end in a sleep.
                async with self._gate.pause():
                    if self._gate.is_asleep:
                        await _uncancellable(self._wake_up())
            return pb.WakeResponse()

    async def FlushCache(
        self, request: pb.FlushCacheRequest, context: Context
    ) -> pb.FlushCacheResponse:
        async with reporting_errors(context):
            refuse_unknown_fields(request)
            self._serving(request.model)
            await self._engine.order(FlushCache())
            return pb.FlushCacheResponse()

    @asynccontextmanager
    async def _staging(self, request: pb.StageWeightsRequest) -> AsyncIterator[StagedUpdate]:
        refuse_unknown_fields(request)
        check_update(request.update)
        if self._config.nodes.nnodes > 1:
            message = "a shard over several hosts cannot update its weights; start a new one"
            raise DemaskError(grpc.StatusCode.UNIMPLEMENTED, message)
        setup = StagerSetup(self._serving().served, self._config.logs)
        await self._take_turn()
        try:
            with closing(MemoryFile.empty()) as file:
                self._staged = await self.stager.stage(request, file, setup)
                yield self._staged
        except DemaskError as error:
            log.warning("%s", error.message)
            raise
        finally:
            self._staged = None
            self._update_turn.release()

    async def _take_turn(self) -> None:
        try:
            async with asyncio.timeout(TURN_SECONDS):
                await self._update_turn.acquire()
        except TimeoutError:
            message = "another update is in progress"
            raise DemaskError(grpc.StatusCode.ABORTED, message, Reason.UPDATE_IN_PROGRESS) from None

    async def _install(self, staged: StagedUpdate, number: int) -> pb.InstallWeightsResponse:
        async with self._gate.pause():
            if staged is not self._staged or staged.installed.is_set():
                raise _not_staged()
            began = time.monotonic()
            # The staging call may be cancelled meanwhile, so the ranks get a handle of their own.
            await _uncancellable(self._write_weights(staged, staged.file.duplicate(), number))
            seconds = time.monotonic() - began
        staged.installed.set()
        return pb.InstallWeightsResponse(version=staged.version, install_seconds=seconds)

    async def _write_weights(self, staged: StagedUpdate, file: MemoryFile, number: int) -> None:
        await self._engine.order(Install(file.path))
        self._drop_file_for_waking()
        if self._gate.is_asleep:
            self._file_for_waking = file
        else:
            file.close()

        assert self._service.loaded
        description = deepcopy(self._service.loaded.description)
        # The version counts too, so that an answer never moves to weights of another name.
        identity = "\n".join([description.base_fingerprint, staged.digest, staged.version])
        description.fingerprint = hashlib.sha256(identity.encode()).hexdigest()
        description.update_number = number
        description.model.weights_version = staged.version
        description.model.revision = ""
        self._service.loaded = replace(self._service.loaded, description=description)
        log.info("the weights are now version %s", staged.version)

    async def _fall_asleep(self) -> None:
        await self._engine.order(Sleep())
        self._gate.is_asleep = True
        log.info("asleep")

    async def _wake_up(self) -> None:
        await self._engine.order(Wake())
        self._drop_file_for_waking()
        self._gate.is_asleep = False
        log.info("awake")

    def _drop_file_for_waking(self) -> None:
        if self._file_for_waking:
            self._file_for_waking.close()
            self._file_for_waking = None

    def _serving(self, name: str = "") -> Ready:
        loaded = self._service.serving()
        model = loaded.description.model
        if model.engine != "native":
            message = f"a shard with --engine {model.engine} has no admin service"
            raise DemaskError(grpc.StatusCode.UNIMPLEMENTED, message)
        if name not in ("", model.name, model.name.rpartition("/")[2]):
            message = f"this shard serves {model.name}, not {name!r:.80}"
            raise DemaskError(grpc.StatusCode.NOT_FOUND, message, Reason.MODEL_NOT_FOUND, "model")
        return loaded


def _not_staged() -> DemaskError:
    return invalid("no update with that ticket is staged", "ticket")


async def _uncancellable(work: Awaitable[T]) -> T:
    """The ranks cannot stop half-way, so a cancellation waits until they have finished."""
    task = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(task)
    finally:
        await asyncio.wait([task])
