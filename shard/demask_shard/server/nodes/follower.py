"""The front of a node other than node 0. It serves only health and metrics."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from typing import NoReturn

from demask_common.errors import ExitReason, FatalError
from demask_common.lifetime import Lifetime, first_of
from demask_common.listener import Listener, ListenOptions
from demask_common.metrics import Metrics
from demask_shard.models.loading.hub import remove_partial_files, resolve_revision_async
from demask_shard.server.launch import RankGroup
from demask_shard.server.nodes.heartbeats import BEAT_SECONDS, Heartbeats
from demask_shard.server.nodes.meeting import meet
from demask_shard.server.options import ShardConfig

EXIT_SECONDS = 5  # Node 0 gets so long to exit after its drain.


async def run_follower(
    listen: ListenOptions, config: ShardConfig, on_ready: Callable[[str], None]
) -> None:
    lifetime = Lifetime(listen.files())
    listener = Listener(listen, "demask.v1.Shard", Metrics("shard"))
    heartbeats = Heartbeats(config.nodes.node_timeout, on_draining=lifetime.stopping.set)
    group: RankGroup | None = None

    async def run_ranks() -> None:
        nonlocal group
        group = RankGroup(config, meeting=await meet(config, heartbeats))
        await first_of(_watch_pulses(group), serve(group))

    async def serve(group: RankGroup) -> None:
        commit = await resolve_revision_async(config.options.model, config.options.revision)
        pinned = replace(config, options=replace(config.options, revision=commit))
        await asyncio.gather(*(rank.start(pinned) for rank in group.ranks))
        await listener.set_ready(True)
        on_ready(listener.address)
        try:
            await first_of(*(rank.receive() for rank in group.ranks))
        except FatalError:
            await asyncio.sleep(BEAT_SECONDS)  # If node 0 has gone first, a heartbeat says why.
            raise

    async def drain_when_asked() -> None:
        """Node 0 drains for the whole shard, and needs these ranks until it has."""
        await lifetime.stopping.wait()
        heartbeats.is_draining = True
        await lifetime.drain(lambda: group is not None, listen.drain_timeout + EXIT_SECONDS)

    failure = "it was stopped"
    try:
        await listener.start()
        reloading = lifetime.reload_when_asked(listener.credentials.reload)
        await first_of(run_ranks(), heartbeats.watch(), drain_when_asked(), reloading)
    except FatalError as error:
        failure = str(error)
        if not lifetime.stopping.is_set():
            raise
    finally:
        heartbeats.close(failure)
        if group:
            group.kill()
        remove_partial_files(config.options.model)
        await listener.close()


async def _watch_pulses(group: RankGroup) -> NoReturn:
    """Node 0 notices a step that hangs, but not a rank here that freezes while it is idle."""
    while not any(rank.pulse.is_frozen(is_loading=True) for rank in group.ranks):  # noqa: ASYNC110
        await asyncio.sleep(BEAT_SECONDS)
    raise FatalError("a rank has frozen", reason=ExitReason.HUNG, flags=["--step-timeout"])
