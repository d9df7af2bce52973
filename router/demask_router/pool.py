"""The shards behind a router: which belong to it, which are ready, and what model they serve."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable
from copy import deepcopy
from dataclasses import replace

from demask.errors import DemaskError
from demask.v1 import inference_pb2, shard_pb2
from demask_common.checks import honours_cache_salt
from demask_router.model import Model
from demask_router.options import RouterOptions, ShardAccess
from demask_router.shard import Shard
from demask_router.tokenizer import ModelTokenizer

log = logging.getLogger(__name__)

RETRY_SECONDS = 0.25


class OtherModelError(Exception):
    pass


class ShardPool:
    """A pool serves the model of the first shard that answers.

    It changes to another model only when no shard of the current one has been heard from lately.
    """

    def __init__(
        self,
        access: ShardAccess,
        options: RouterOptions,
        on_readiness: Callable[[bool], Awaitable[None]],
    ) -> None:
        self.model: Model | None = None
        self.shards: dict[str, Shard] = {}
        self._access = access
        self._timeout = options.shard_timeout
        self._on_readiness = on_readiness
        # A model is kept for as long as a stream would wait for one of its shards.
        self._keep_model_seconds = max(options.shard_wait, options.shard_timeout)
        self.closed = False
        self._watchers: dict[Shard, asyncio.Task[None]] = {}
        self._changed = asyncio.Event()
        self._admitting = asyncio.Lock()

    def add(self, address: str, server_name: str | None = None) -> None:
        shard = Shard(address, self._access, server_name, self._timeout)
        self.shards[address] = shard
        self._watchers[shard] = asyncio.create_task(self._watch(shard))

    def remove(self, address: str) -> None:
        """The shard gets no new requests, and is let go once it has finished ours."""
        self.shards.pop(address).retired = True
        self._refresh_info()

    def ready_shards(self) -> list[Shard]:
        return [shard for shard in self.shards.values() if shard.ready]

    async def changed(self, timeout: float | None) -> None:
        """Returns when some shard's readiness changes, or the time is up."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._changed.wait(), timeout)

    async def close(self) -> None:
        """Ends the requests that are left, too."""
        self.closed = True
        self._wake_waiters()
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
                        problem = None if ready else "it is draining"
                        logged = await self._set_state(shard, problem, logged)
                except DemaskError as error:
                    logged = await self._set_state(shard, error.message, logged)
                except OtherModelError as error:
                    logged = await self._set_state(shard, str(error), logged)
                except Exception as error:
                    # One cause is a tokenizer that this router's libraries cannot read.
                    logged = await self._set_state(shard, repr(error), logged)
                await asyncio.sleep(RETRY_SECONDS)
            await self._on_readiness(bool(self.ready_shards()))
        finally:
            del self._watchers[shard]
            await shard.close()

    async def _admit(self, shard: Shard, description: shard_pb2.DescribeResponse) -> None:
        async with self._admitting:
            shard.description = description
            shard.last_heard = time.monotonic()
            model = self.model
            name, fingerprint = description.model.name, description.fingerprint
            if model and model.fingerprint == fingerprint:
                self.model = replace(model, names=model.names | {name})
            elif model and self._heard_lately(model):
                raise OtherModelError(
                    f"it is kept out, as it serves another model or tokenizer ({name}, "
                    f"{fingerprint:.8}) "
                    f"than ours ({model.info.name}, {model.fingerprint:.8})"
                )
            else:
                files = await shard.tokenizer_files()
                tokenizer = None
                if files:
                    tokenizer = await asyncio.to_thread(ModelTokenizer, files, description.model)
                self.model = Model(description.model, fingerprint, tokenizer, frozenset([name]))
                log.info("serving %s", name)
            shard.joined = time.monotonic()

    def _serving(self, model: Model) -> list[Shard]:
        return [
            shard
            for shard in self.shards.values()
            if shard.description and shard.description.fingerprint == model.fingerprint
        ]

    def _heard_lately(self, model: Model) -> bool:
        since = time.monotonic() - self._keep_model_seconds
        return any(shard.last_heard > since for shard in self._serving(model))

    def _refresh_info(self) -> None:
        if self.model is None:
            return
        newest_first = sorted(self._serving(self.model), key=lambda shard: -shard.joined)
        infos = [
            shard.description.model for shard in newest_first if shard.ready and shard.description
        ]
        if infos:
            self.model = replace(self.model, info=_describe_fleet(infos))

    def _wake_waiters(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _set_state(self, shard: Shard, problem: str | None, logged: str | None) -> str:
        """Returns the state, which is logged only when it differs from the last."""
        state = f"not ready: {problem}" if problem else "ready"
        if state != logged or shard.ready != (problem is None):
            shard.ready = problem is None
            self._refresh_info()
            await self._on_readiness(bool(self.ready_shards()))
            self._wake_waiters()
        if state != logged:
            log.log(
                logging.WARNING if problem else logging.INFO, "shard %s is %s", shard.address, state
            )
        return state


def _describe_fleet(newest_first: list[inference_pb2.ModelInfo]) -> inference_pb2.ModelInfo:
    """Makes one description out of those of the ready shards.

    Defaults come from the native shard that joined last, so a rollout's new defaults take effect.
    """
    # Only the native engine has no fixed settings, and `min` returns the first of equals.
    fleet = deepcopy(min(newest_first, key=lambda info: len(info.fixed_settings)))
    # A request may move to any shard, so it must fit all of them.
    fleet.context_length = min(info.context_length for info in newest_first)
    # One able shard is enough for these, because a request goes only to shards that honour it.
    fleet.has_priority = any(info.has_priority for info in newest_first)
    fleet.has_cache_salt = any(honours_cache_salt(info) for info in newest_first)
    return fleet
