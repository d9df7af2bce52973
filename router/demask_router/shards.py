"""The shards behind a router: which are ready, how busy they are, and which gets the next request."""

import asyncio
import logging
import random
from collections.abc import Awaitable, Callable

import grpc

from demask.channels import CHANNEL_OPTIONS
from demask.errors import DemaskError
from demask.v1 import shard_pb2
from demask.v1.shard_pb2_grpc import ShardStub
from demask_router.model import Model

log = logging.getLogger(__name__)

RETRY_SECONDS = 0.25


class Shard:
    def __init__(self, address: str) -> None:
        self.address = address
        self.channel = grpc.aio.insecure_channel(address, CHANNEL_OPTIONS)
        self.stub = ShardStub(self.channel)
        self.ready = False
        self.own_requests = 0  # counted here, as reports lag behind a burst
        self.other_requests = 0  # other routers', at the last report


class ShardPool:
    def __init__(self, on_readiness: Callable[[bool], Awaitable[None]]) -> None:
        self.model: Model | None = None
        self._shards: dict[str, Shard] = {}
        self._watchers: list[asyncio.Task[None]] = []
        self._any_ready = asyncio.Event()
        self._on_readiness = on_readiness
        self._fetching = asyncio.Lock()

    def add(self, address: str) -> None:
        shard = self._shards[address] = Shard(address)
        self._watchers.append(asyncio.create_task(self._watch(shard)))

    async def wait_ready(self, timeout: float | None) -> Model:
        try:
            async with asyncio.timeout(timeout):
                while not self._any_ready.is_set():
                    await self._any_ready.wait()
        except TimeoutError:
            raise DemaskError(grpc.StatusCode.UNAVAILABLE, f"no shard became ready within {timeout:.1f} s") from None
        assert self.model
        return self.model

    def least_loaded(self) -> Shard:
        ready = [shard for shard in self._shards.values() if shard.ready]
        return min(ready, key=lambda shard: (shard.own_requests + shard.other_requests, random.random()))

    async def close(self) -> None:
        for watcher in self._watchers:
            watcher.cancel()
        await asyncio.gather(*(shard.channel.close(None) for shard in self._shards.values()))

    async def _watch(self, shard: Shard) -> None:
        while True:
            try:
                description = await shard.stub.Describe(shard_pb2.DescribeRequest())
                async with self._fetching:
                    self.model = self.model or await Model.fetch(shard.stub, description)
                async for load in shard.stub.WatchLoad(shard_pb2.WatchLoadRequest()):
                    shard.other_requests = max(0, load.running + load.waiting - shard.own_requests)
                    await self._set_ready(shard, load.ready)
            except grpc.RpcError:
                await self._set_ready(shard, False)
            await asyncio.sleep(RETRY_SECONDS)

    async def _set_ready(self, shard: Shard, ready: bool) -> None:
        if shard.ready == ready:
            return
        shard.ready = ready
        log.info("shard %s is %s", shard.address, "ready" if ready else "not ready")
        any_ready = any(shard.ready for shard in self._shards.values())
        await self._on_readiness(any_ready)
        (self._any_ready.set if any_ready else self._any_ready.clear)()
