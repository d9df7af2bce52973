"""The shards behind a router: which belong to it, which are ready, and what model they serve."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from copy import deepcopy

from demask.errors import DemaskError
from demask.v1 import shard_pb2
from demask_router.model import Model
from demask_router.options import ShardAccess
from demask_router.shard import Shard
from demask_router.tokenizer import ModelTokenizer

log = logging.getLogger(__name__)

RETRY_SECONDS = 0.25


class OtherModelError(Exception):
    pass


class ShardPool:
    """It serves the model of the first shard that answers, for as long as any member was last seen serving it."""

    def __init__(self, access: ShardAccess, timeout: float, on_readiness: Callable[[bool], Awaitable[None]]) -> None:
        self.model: Model | None = None
        self.shards: dict[str, Shard] = {}
        self._access, self._timeout, self._on_readiness = access, timeout, on_readiness
        self._watchers: dict[Shard, asyncio.Task[None]] = {}
        self._changed = asyncio.Event()
        self._admitting = asyncio.Lock()

    def add(self, address: str, server_name: str | None = None) -> None:
        shard = self.shards[address] = Shard(address, self._access, server_name, self._timeout)
        self._watchers[shard] = asyncio.create_task(self._watch(shard))

    def remove(self, address: str) -> None:
        """The shard gets no new requests, and is let go once it has finished ours."""
        self.shards.pop(address).retired = True

    def ready_shards(self) -> list[Shard]:
        return [shard for shard in self.shards.values() if shard.ready]

    async def changed(self, timeout: float | None) -> None:
        """Returns when some shard's readiness changes, or the time is up."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._changed.wait(), timeout)

    async def close(self) -> None:
        for watcher in self._watchers.values():
            watcher.cancel()
        await asyncio.gather(*self._watchers.values(), return_exceptions=True)

    async def _watch(self, shard: Shard) -> None:
        logged = None
        try:
            while not shard.retired:
                try:
                    await self._admit(shard, await shard.describe())
                    async for ready in shard.reports():
                        if shard.retired and not shard.requests:
                            break
                        logged = await self._set_state(shard, None if ready else "it is draining", logged)
                except (DemaskError, OtherModelError) as error:
                    logged = await self._set_state(shard, getattr(error, "message", str(error)), logged)
                except Exception as error:  # such as a tokenizer that this router's libraries cannot read
                    logged = await self._set_state(shard, repr(error), logged)
                await asyncio.sleep(RETRY_SECONDS)
            await self._on_readiness(bool(self.ready_shards()))
        finally:
            del self._watchers[shard]
            await shard.close()

    async def _admit(self, shard: Shard, description: shard_pb2.DescribeResponse) -> None:
        async with self._admitting:
            shard.description, model = description, self.model
            if model and model.fingerprint == description.fingerprint:
                tokenizer = model.tokenizer
            elif model and self._descriptions_of(model.fingerprint):
                its = f"{description.model.name}, {description.fingerprint:.8}"
                ours = f"{model.info.name}, {model.fingerprint:.8}"
                raise OtherModelError(
                    f"it is kept out, as it serves another model or tokenizer ({its}) than ours ({ours})"
                )
            else:
                files = await shard.tokenizer_files()
                tokenizer = await asyncio.to_thread(ModelTokenizer, files, description.model) if files else None
                log.info("serving %s", description.model.name)
            # Defaults follow the newest shard of the ablest engine, as a rollout would want. Any request must fit every shard.
            peers = [description, *self._descriptions_of(description.fingerprint)]
            info = deepcopy(min(peers, key=lambda peer: len(peer.model.fixed_settings)).model)
            info.context_length = min(peer.model.context_length for peer in peers)
            self.model = Model(info, description.fingerprint, tokenizer)

    def _descriptions_of(self, fingerprint: str) -> list[shard_pb2.DescribeResponse]:
        descriptions = (shard.description for shard in self.shards.values())
        return [description for description in descriptions if description and description.fingerprint == fingerprint]

    async def _set_state(self, shard: Shard, problem: str | None, logged: str | None) -> str:
        """Returns the state, which is logged only when it differs from the last."""
        state = f"not ready: {problem}" if problem else "ready"
        if state != logged or shard.ready != (problem is None):
            shard.ready = problem is None
            await self._on_readiness(bool(self.ready_shards()))
            self._changed.set()
            self._changed = asyncio.Event()
        if state != logged:
            log.log(logging.WARNING if problem else logging.INFO, "shard %s is %s", shard.address, state)
        return state
