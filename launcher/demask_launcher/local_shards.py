"""The shards of `demask serve`, as members of its router's pool."""

import asyncio
from dataclasses import dataclass
from typing import Any

import click

from demask_common.errors import FatalError, StartupError
from demask_common.options import option
from demask_launcher.gpus import shard_environments, visible_gpus
from demask_launcher.supervisor import POLL_SECONDS, ServerExitedError, Supervised, Supervisor
from demask_router.pool import ShardPool
from demask_shard.models.loading.hub import resolve_revision_async


@dataclass(frozen=True, kw_only=True)
class FleetOptions:
    dp: int = option(
        1, "Shards, each a copy of the model on --tp GPUs of its own.", low=1, high=256
    )
    first_gpu: int = option(0, "The first of the visible GPUs to use.", low=0)


class Member:
    """Keeps a shard in the pool under its current address."""

    def __init__(self, shard: Supervised, pool: ShardPool) -> None:
        self._shard = shard
        self._pool = pool
        self._address: str | None = None
        self._last_heard = 0.0
        self._silent_polls = 0

    def update(self) -> None:
        address = self._shard.address
        assert address
        if address != self._address:
            if self._address:
                self._pool.remove(self._address)
            self._pool.add(address)
            self._address = address

        # A front whose event loop is stuck still answers pings, but sends no load reports.
        last_heard = self._pool.shards[address].last_heard
        is_silent = self._shard.is_ready and last_heard == self._last_heard
        self._silent_polls = self._silent_polls + 1 if is_silent else 0
        self._last_heard = last_heard
        if self._silent_polls * POLL_SECONDS > self._shard.timeout:
            self._shard.kill_as_hung()


async def run_shards(
    supervisor: Supervisor,
    fleet: FleetOptions,
    flags: dict[str, Any],
    keys: dict[str, str],
    pool: ShardPool,
) -> None:
    """Starts the shards together, and restarts any that dies or hangs, until it is cancelled.

    `keys` are environment variables, since any user of the machine could read a flag.
    """
    secret = {name: value for name, value in keys.items() if value}
    # Every shard loads this commit, even one that is restarted after the branch has moved.
    commit = await resolve_revision_async(flags.get("model"), flags.get("revision"))
    flags = flags | {"revision": commit}
    metrics_port = flags.get("metrics_port")
    environments = await asyncio.to_thread(_environments, fleet, flags)
    try:
        for index, environment in enumerate(environments):
            # The shards' metrics ports follow the router's. None (no port) and 0 (any) pass as they
            # are.
            own_port = metrics_port + 1 + index if metrics_port else metrics_port
            supervisor.start("shard", flags | {"metrics_port": own_port}, environment | secret)
        await _keep_in_pool(supervisor, pool)
    except ServerExitedError as error:
        if error.status < 0:
            raise FatalError(
                f"a shard was killed by signal {-error.status} while it loaded; "
                "is there enough memory?"
            ) from None
        raise click.exceptions.Exit(1) from None  # it has said why
    finally:
        await asyncio.to_thread(supervisor.stop)


async def _keep_in_pool(supervisor: Supervisor, pool: ShardPool) -> None:
    members = [Member(shard, pool) for shard in supervisor.servers]
    while True:
        supervisor.poll()
        if supervisor.all_have_started:
            for member in members:
                member.update()
        await asyncio.sleep(POLL_SECONDS)


def _environments(fleet: FleetOptions, flags: dict[str, Any]) -> list[dict[str, str]]:
    if fleet == FleetOptions():
        return [{}]  # counting the GPUs takes seconds
    gpus = [] if flags["device"] == "cpu" else visible_gpus()
    if fleet.first_gpu and not gpus:
        raise StartupError(f"--first-gpu {fleet.first_gpu} needs GPUs, and none is in use")
    ranks = 1 if flags["ranks_share_gpu"] else flags["tp"]
    return shard_environments(gpus, shards=fleet.dp, ranks=ranks, first_gpu=fleet.first_gpu)
