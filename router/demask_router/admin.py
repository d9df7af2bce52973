"""The Admin service of a router, which passes each call on to its shards with the caller's key."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from typing import Any, TypeVar

import grpc

from demask.errors import DemaskError, Reason, invalid, translating_errors
from demask.v1 import admin_pb2 as pb
from demask.v1.admin_pb2_grpc import AdminServicer
from demask_common.checks import refuse_unknown_fields
from demask_common.listener import Context, reporting_errors
from demask_common.updates import check_update, update_number_after
from demask_router.pool import ShardPool
from demask_router.shard import Shard

log = logging.getLogger(__name__)

T = TypeVar("T")
Metadata = tuple[tuple[str, str], ...]
POLL_SECONDS = 0.05


class AdminService(AdminServicer):
    def __init__(self, pool: ShardPool, report_timeout: float) -> None:
        self._pool = pool
        self._report_timeout = report_timeout

    async def UpdateWeights(
        self, request: pb.UpdateWeightsRequest, context: Context
    ) -> pb.UpdateWeightsResponse:
        async with reporting_errors(context):
            check_update(request)
            shards, missed = self._shards_for(request.model, is_for_one_model=True)
            metadata = _key_of(context)
            # Leaving this block ends the staging calls, and shards then drop what is not installed.
            with ExitStack() as staging:
                staged = await _stage(shards, request, metadata, staging)
                installed = await self._install(staged, metadata)
            missed += [shard for shard in shards if shard not in installed]
            return pb.UpdateWeightsResponse(
                version=next(iter(installed.values())).version,
                reach=_reach(list(installed), missed),
                transfer_seconds=max(each.transfer_seconds for each in staged.values()),
                check_seconds=max(each.check_seconds for each in staged.values()),
                install_seconds=max(each.install_seconds for each in installed.values()),
            )

    async def Sleep(self, request: pb.SleepRequest, context: Context) -> pb.SleepResponse:
        reach = await self._relay("Sleep", request, context, lambda shard: shard.is_asleep)
        return pb.SleepResponse(reach=reach)

    async def Wake(self, request: pb.WakeRequest, context: Context) -> pb.WakeResponse:
        reach = await self._relay("Wake", request, context, lambda shard: shard.ready)
        return pb.WakeResponse(reach=reach)

    async def FlushCache(
        self, request: pb.FlushCacheRequest, context: Context
    ) -> pb.FlushCacheResponse:
        reach = await self._relay("FlushCache", request, context, lambda shard: True)
        return pb.FlushCacheResponse(reach=reach)

    async def _relay(
        self, method: str, request: Any, context: Context, is_reported: Callable[[Shard], bool]
    ) -> pb.Reach:
        """Makes the same call of every shard. One that fails does not stop the others."""
        async with reporting_errors(context):
            refuse_unknown_fields(request)
            shards, missed = self._shards_for(request.model, is_for_one_model=False)
            calls = [
                _reply_of(
                    shard, getattr(shard.admin, method)(type(request)(), metadata=_key_of(context))
                )
                for shard in shards
            ]
            for result in await asyncio.gather(*calls, return_exceptions=True):
                if isinstance(result, BaseException):
                    raise result
            await self._until_reported(shards, is_reported)
            return _reach(shards, missed)

    async def _install(
        self, staged: dict[Shard, pb.StageWeightsResponse], metadata: Metadata
    ) -> dict[Shard, pb.InstallWeightsResponse]:
        """There is no way back from here, so a shard that fails is only left out."""
        number = update_number_after(max(each.update_number for each in self._pool.shards.values()))
        calls = []
        for shard, response in staged.items():
            request = pb.InstallWeightsRequest(ticket=response.ticket, update_number=number)
            calls.append(_reply_of(shard, shard.staging.InstallWeights(request, metadata=metadata)))

        installed = {}
        errors = []
        results = await asyncio.gather(*calls, return_exceptions=True)
        for shard, result in zip(staged, results, strict=True):
            if isinstance(result, BaseException):
                log.warning("an update was not installed: %s", result)
                errors.append(result)
            else:
                installed[shard] = result
        if not installed:
            raise errors[0]
        await self._until_reported(list(installed), lambda shard: shard.update_number >= number)
        return installed

    async def _until_reported(
        self, shards: list[Shard], is_reported: Callable[[Shard], bool]
    ) -> None:
        """Waits for the shards' reports, so that the caller's next request meets the new state."""
        with suppress(TimeoutError):
            async with asyncio.timeout(self._report_timeout):
                while not all(is_reported(shard) and not shard.is_paused for shard in shards):
                    await self._pool.changed(POLL_SECONDS)

    def _shards_for(self, name: str, is_for_one_model: bool) -> tuple[list[Shard], list[Shard]]:
        """The model's shards that are up, and those that are not."""
        shards = list(self._pool.shards.values())
        if not name and is_for_one_model:
            name = self._only_name()
        if name:
            name = self._pool.catalog.full_name(name)
            models = {shard.model for shard in shards if shard.model and name in shard.model.names}
            # A model has several names if its folders do. A shard that never answered has none.
            names = {"", name}.union(*(model.names for model in models))
            shards = [shard for shard in shards if shard.name in names]
        up = [shard for shard in shards if shard.is_up]
        if not up:
            raise DemaskError(grpc.StatusCode.UNAVAILABLE, "no shard is up", Reason.NO_READY_SHARD)
        return up, [shard for shard in shards if not shard.is_up]

    def _only_name(self) -> str:
        models = [shard.model for shard in self._pool.shards.values() if shard.model]
        if not models:
            return ""
        if any(model.names.isdisjoint(models[0].names) for model in models):
            names = ", ".join(sorted({model.info.name for model in models}))
            message = f"model must say which to update: {names:.400}"
            raise invalid(message, "model", Reason.MISSING_REQUIRED_PARAMETER)
        return models[0].info.name


async def _stage(
    shards: list[Shard], update: pb.UpdateWeightsRequest, metadata: Metadata, staging: ExitStack
) -> dict[Shard, pb.StageWeightsResponse]:
    """Raises as soon as one shard refuses."""
    reads = []
    for rank, shard in enumerate(shards, start=1):
        request = pb.StageWeightsRequest(update=update, rank=rank, world_size=len(shards) + 1)
        call: Any = shard.staging.StageWeights(request, metadata=metadata)
        read = asyncio.ensure_future(_reply_of(shard, call.read()))
        staging.callback(call.cancel)
        staging.callback(read.cancel)
        reads.append(read)
    responses: list[pb.StageWeightsResponse] = await asyncio.gather(*reads)
    if len({response.digest for response in responses}) > 1:
        message = "the update is refused: the shards found different weights under its path"
        raise invalid(message, None, Reason.BAD_WEIGHTS)
    return dict(zip(shards, responses, strict=True))


async def _reply_of(shard: Shard, reply: Awaitable[T]) -> T:
    """A shard's reply, or an error that names the shard."""
    try:
        with translating_errors():
            return await reply
    except DemaskError as error:
        message = f"shard {shard.address}: {error.message}"
        raise DemaskError(error.code, message, error.reason, error.field) from None
    except asyncio.CancelledError:
        task = asyncio.current_task()
        if task and task.cancelling():
            raise
        # Nobody cancelled this task, so the pool has closed the shard's channel.
        message = f"shard {shard.address} stopped answering"
        raise DemaskError(grpc.StatusCode.UNAVAILABLE, message, Reason.SHARDS_FAILED) from None


def _key_of(context: Context) -> Metadata:
    return (("authorization", str(dict(context.invocation_metadata() or ())["authorization"])),)


def _reach(shards: list[Shard], missed: list[Shard]) -> pb.Reach:
    return pb.Reach(
        shards=[shard.address for shard in shards], missed=[shard.address for shard in missed]
    )
