"""The shards behind a router: which belong to it, and which are ready."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable

from demask.errors import DemaskError, invalid
from demask_common.errors import StartupError
from demask_router.call import Call
from demask_router.catalog import Catalog
from demask_router.model import Model
from demask_router.options import RouterOptions, ShardAccess
from demask_router.prefill import mismatches
from demask_router.shard import Shard

log = logging.getLogger(__name__)

RETRY_SECONDS = 0.25
REWATCH_SECONDS = 0.01  # after a shard has ended its reports, or we have


class ShardPool:
    def __init__(
        self,
        access: ShardAccess,
        options: RouterOptions,
        on_readiness: Callable[[bool], Awaitable[None]],
        on_model: Callable[[str], None],
    ) -> None:
        self.shards: dict[str, Shard] = {}
        # A model is kept for as long as a stream would wait for one of its shards.
        self.catalog = Catalog(self.shards, max(options.shard_wait, options.shard_timeout))
        self.calls: set[Call] = set()  # all that are in progress
        self.closed = False
        self._access = access
        self._timeout = options.shard_timeout
        self._on_readiness = on_readiness
        self._on_model = on_model  # It gets the name of each shard's model.
        self._tls = access.read_tls()
        self._has_been_ready = False
        self._watchers: dict[Shard, asyncio.Task[None]] = {}
        self._changed = asyncio.Event()

    def add(self, address: str, server_name: str | None = None) -> None:
        shard = Shard(address, server_name, self._tls, self._access.shard_api_key, self._timeout)
        shard.is_founder = not self._has_been_ready
        self.shards[address] = shard
        self._watchers[shard] = asyncio.create_task(self._watch(shard))

    def remove(self, address: str) -> None:
        """The shard gets no new requests, and is let go once it has finished ours."""
        shard = self.shards.pop(address)
        shard.retired = True
        self.catalog.note_departure(shard)
        self._wake_waiters()

    async def renew_certificates(self) -> None:
        """If those for the shards have changed, new calls go over new connections."""
        try:
            tls = self._access.read_tls()
        except StartupError:
            return  # A file has changed again since it was checked, so another reload is coming.
        if tls != self._tls:
            self._tls = tls
            for shard in self._watchers:
                shard.connect(tls)

    def ready_shards(self) -> list[Shard]:
        return list(filter(self.catalog.takes_new_calls, self.shards.values()))

    def choose_model(self, name: str, pin: str) -> Model | None:
        """As `Catalog.choose`, but a call that is pinned to a shard gets that shard's model."""
        if not pin:
            return self.catalog.choose(name)
        if not self.shards:
            return None
        if pin not in self.shards:
            message = f"shard must be one of this router's ({', '.join(self.shards):.400})"
            raise invalid(f"{message}, not {pin!r:.80}", "shard")
        model = self.shards[pin].model
        if model and name and self.catalog.full_name(name) not in model.names:
            raise invalid(f"shard {pin} serves {model.info.name}, not {name!r:.80}", "shard")
        return None if model and self.catalog.is_outdated(model) else model

    async def changed(self, timeout: float | None) -> None:
        """Returns when some shard's readiness changes, or the time is up."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._changed.wait()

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
                    await self.catalog.admit(shard, await shard.describe())
                    self._on_model(shard.name)
                    async with contextlib.aclosing(shard.reports()) as reports:
                        async for ready in reports:
                            if shard.retired and not shard.requests:
                                break
                            self._note_awaited_calls(shard)
                            logged = await self._set_state(shard, _problem(shard, ready), logged)
                            if shard.awaits_release and not shard.awaited_calls:
                                break  # Closing the reports releases our hold on its weights.
                    if shard.ready:  # It counts as paused until its next report, so calls wait.
                        shard.is_paused = True
                        shard.ready = False
                    await asyncio.sleep(REWATCH_SECONDS)
                    continue
                except DemaskError as error:
                    problem = error.message
                except Exception as error:
                    # One cause is a tokenizer that this router's libraries cannot read.
                    problem = repr(error)
                self._mark_unreachable(shard, problem)
                logged = await self._set_state(shard, problem, logged)
                await asyncio.sleep(RETRY_SECONDS)
            await self._report_readiness()
        finally:
            self.catalog.note_departure(shard)  # It may have been admitted after its removal.
            del self._watchers[shard]
            await shard.close()

    def _note_awaited_calls(self, shard: Shard) -> None:
        """A pause awaits the calls that were using the shard's weights when we learned of it."""
        if not shard.awaits_release:
            shard.awaited_calls = None
            return
        in_progress = {call for call in self.calls if call.model is shard.model}
        if shard.awaited_calls is None:
            shard.awaited_calls = in_progress
        shard.awaited_calls &= in_progress

    def _mark_unreachable(self, shard: Shard, problem: str) -> None:
        """Its update goes on counting for --shard-timeout, since the break may be short."""
        shard.is_paused = shard.is_asleep = False
        shard.load.Clear()
        shard.problem = problem
        if shard.update_number and time.monotonic() - shard.last_heard > self._timeout:
            shard.update_number = 0
            self._wake_waiters()

    async def _report_readiness(self) -> None:
        """A router whose shards sleep counts as ready, or Kubernetes would let no one wake them."""
        await self._on_readiness(any(shard.is_up for shard in self.shards.values()))

    def _wake_waiters(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _set_state(self, shard: Shard, problem: str | None, logged: str | None) -> str:
        """Returns the state, which is logged only when it differs from the last."""
        state = f"not ready: {problem}" if problem else "ready"
        if state != logged or shard.ready != (problem is None):
            shard.ready = problem is None
            self._has_been_ready |= shard.ready
            if shard.model:
                self.catalog.refresh(shard.model)
            await self._report_readiness()
            self._wake_waiters()
        if state != logged:
            level = logging.INFO if shard.is_up else logging.WARNING
            log.log(level, "shard %s is %s", shard.address, state)
            if shard.ready and shard.model:
                _warn_of_mismatches(shard, self.catalog.shards_of(shard.model))
        return state


def _warn_of_mismatches(newcomer: Shard, peers: list[Shard]) -> None:
    for lender in (shard for shard in peers if shard.is_prefill):
        for reason in mismatches(lender, peers if lender is newcomer else [newcomer]):
            log.warning("prefill shard %s: %s", lender.address, reason)


def _problem(shard: Shard, is_ready: bool) -> str | None:
    if is_ready:
        return None
    if shard.is_paused:
        return "it has paused for the admin service"
    return "it is asleep" if shard.is_asleep else "it is draining"
