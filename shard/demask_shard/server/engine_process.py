"""The engine as the front process sees it."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Callable
from dataclasses import replace
from typing import NoReturn

import grpc

from demask.errors import DemaskError
from demask_common.errors import ExitReason, FatalError
from demask_common.lifetime import first_of
from demask_shard.models.loading.hub import remove_partial_files, resolve_revision_async
from demask_shard.scheduling.messages import Cancel, Failure, Load, Report, Request, Update
from demask_shard.server.launch import RankGroup
from demask_shard.server.link import (
    Chore,
    Done,
    FlushCache,
    Pause,
    ProfilingSet,
    Ready,
    SetProfiling,
)
from demask_shard.server.mailbox import Mailbox
from demask_shard.server.nodes.meeting import Meeting
from demask_shard.server.options import ShardConfig

WATCHDOG_TICK = 0.1  # seconds


class EngineProcess:
    def __init__(self, config: ShardConfig, on_step: Callable[[float], None]) -> None:
        self.load = Load()
        self._config = config
        self._options = config.options
        self._on_step = on_step
        self._group: RankGroup | None = None
        self._mailboxes: dict[int, Mailbox] = {}  # of the requests that the engine holds
        self._profile_calls: deque[asyncio.Future[ProfilingSet]] = deque()
        self._order: asyncio.Future[Done | DemaskError] | None = None  # the one being done
        self._is_loading = True
        self._owes_report = False
        self._silent_ticks = 0
        self._pause_seconds = 0.0  # The leader has announced that it will be silent for so long.

    async def start(self, meeting: Meeting | None) -> Ready:
        """Returns once the model is loaded and warm on every rank."""
        self._group = RankGroup(self._config, meeting=meeting)
        self._leader, *self._followers = self._group.ranks
        commit = await resolve_revision_async(self._options.model, self._options.revision)
        config = replace(self._config, options=replace(self._options, revision=commit))
        starts = [rank.start(config) for rank in self._group.ranks]
        ready: Ready = (await asyncio.gather(*starts))[0]
        self.load = ready.load
        self._is_loading = False
        return ready

    async def run(self) -> None:
        """Delivers updates. Raises FatalError as soon as a rank dies."""
        followers = (rank.receive() for rank in self._followers)
        await first_of(self._relay(), *followers)

    async def watch(self) -> NoReturn:
        """Raises FatalError when a step hangs or a rank freezes, also while the ranks load.

        It counts ticks, not the clock, so a pause of this process is not blamed on the ranks.
        """
        timeout = self._options.step_timeout
        while self._silent_ticks * WATCHDOG_TICK <= timeout + self._pause_seconds:
            await asyncio.sleep(WATCHDOG_TICK)
            is_pausing = self._silent_ticks * WATCHDOG_TICK < self._pause_seconds
            if self._owes_report or is_pausing:
                # Every step needs every rank, so the ranks are left to work without pings.
                self._silent_ticks += 1
            else:
                self._check_pulses()
        raise FatalError(
            f"a step has hung for {timeout:g} s; if steps can take that long, raise --step-timeout",
            reason=ExitReason.HUNG,
            flags=["--step-timeout"],
        )

    async def generate(self, request: Request) -> AsyncGenerator[Update, None]:
        """Yields a request's updates. Closing the generator cancels it."""
        if self._is_full_for(request):
            yield Update(request.key, failure=Failure.QUEUE_FULL)
            return
        mailbox = Mailbox(request.priority)
        self._mailboxes[request.key] = mailbox
        self._leader.send(request)
        self._owes_report = True
        try:
            while not (update := await mailbox.get()).last:
                yield update
            yield update
        finally:
            if self._mailboxes.pop(request.key, None):
                self._leader.send(Cancel(request.key))

    async def set_profiling(self, on: bool) -> str:
        """Returns the trace's path when it stops one."""
        if not self._options.profile_dir:
            raise DemaskError(
                grpc.StatusCode.FAILED_PRECONDITION,
                "profiling is off; start the shard with --profile-dir",
            )
        call = asyncio.get_running_loop().create_future()
        self._profile_calls.append(call)
        self._leader.send(SetProfiling(on))
        result: ProfilingSet = await asyncio.shield(call)
        if result.error:
            raise DemaskError(grpc.StatusCode.FAILED_PRECONDITION, result.error)
        return result.path

    async def order(self, chore: Chore | FlushCache) -> None:
        """Returns once the ranks have done it. Only FlushCache may come while requests run."""
        while self._order:
            await asyncio.wait([self._order])
        self._order = asyncio.get_running_loop().create_future()
        self._leader.send(chore)
        result = await asyncio.shield(self._order)
        if isinstance(result, DemaskError):
            raise result

    @property
    def has_requests(self) -> bool:
        return bool(self._mailboxes)

    def give_up_requests(self) -> None:
        """Ends every request after the updates that it already has."""
        for key, mailbox in self._mailboxes.items():
            mailbox.put(Update(key, failure=Failure.DRAINED))

    def kill(self) -> None:
        if self._group:
            self._group.kill()
        remove_partial_files(self._options.model)

    def _is_full_for(self, request: Request) -> bool:
        """Refuses at once what the engine would refuse when its step ends."""
        max_running = self._options.max_running
        excess = len(self._mailboxes) - max_running - self._options.max_waiting
        if excess < 0:
            return False
        # Requests that give way to more urgent ones wait beside the queue, up to `max_running` of
        # them. Only the engine knows whether there are any.
        is_one_priority = all(
            each.priority == request.priority for each in self._mailboxes.values()
        )
        return is_one_priority or excess >= max_running

    async def _relay(self) -> None:
        while True:
            message: (
                Report | Pause | ProfilingSet | Done | DemaskError
            ) = await self._leader.receive()
            self._silent_ticks = 0
            self._pause_seconds = 0.0
            if isinstance(message, Pause):
                self._pause_seconds = message.seconds
                continue
            if isinstance(message, ProfilingSet):
                self._profile_calls.popleft().set_result(message)
                continue
            if isinstance(message, Done | DemaskError):
                assert self._order
                self._order.set_result(message)
                self._order = None
                continue
            if message.load.forwards > self.load.forwards:
                self._on_step(message.seconds)
            self.load = message.load
            for update in message.updates:
                if mailbox := self._mailboxes.get(update.key):
                    mailbox.put(update)
                    if update.last:
                        del self._mailboxes[update.key]
            self._owes_report = bool(self._mailboxes or self.load.running)

    def _check_pulses(self) -> None:
        is_loading = self._is_loading or self._order is not None
        for number, rank in enumerate(self._group.ranks if self._group else ()):
            if rank.pulse.is_frozen(is_loading):
                state = "loads" if is_loading else "is idle"
                raise FatalError(
                    f"rank {number} has frozen while the shard {state}: it has shown no sign of "
                    "life within --step-timeout",
                    reason=ExitReason.HUNG,
                    flags=["--step-timeout"],
                )
