"""The shards of `demask serve`: started together, and restarted when they die."""

import asyncio
import logging
import time
from dataclasses import dataclass
from typing import Any

import click

from demask_common.errors import FatalError, StartupError
from demask_common.lifetime import first_of
from demask_common.options import option
from demask_launcher.child import Child
from demask_launcher.gpus import shard_environments, visible_gpus
from demask_router.pool import ShardPool
from demask_router.shard import Shard
from demask_shard.models.loading.hub import resolve_revision_async

log = logging.getLogger(__name__)

# The delay before a restart, in seconds, doubles until a shard lives for HEALTHY_SECONDS.
FIRST_DELAY, LONGEST_DELAY = 0.5, 30.0
HEALTHY_SECONDS = 60.0
SHORTEST_SILENCE = 5.0  # a router may take a second or two to reconnect
TICK = 0.1


@dataclass(frozen=True, kw_only=True)
class FleetOptions:
    dp: int = option(
        1, "Shards, each a copy of the model on --tp GPUs of its own.", low=1, high=256
    )
    first_gpu: int = option(0, "The first of the visible GPUs to use.", low=0)


class Supervised:
    """One shard, and its successors."""

    def __init__(self, flags: dict[str, Any], environment: dict[str, str]) -> None:
        self._flags, self._environment = flags, environment
        self.child = Child("shard", flags, environment)

    async def address(self) -> str | None:
        """Returns the shard's address, or None if the shard exits before it is ready.

        The event loop does the waiting, because the threads are needed for tokenizing.
        """
        assert self.child.process.stdout
        descriptor = self.child.process.stdout.fileno()
        spoke = asyncio.Event()
        loop = asyncio.get_running_loop()
        loop.add_reader(descriptor, spoke.set)
        try:
            await spoke.wait()
        finally:
            loop.remove_reader(descriptor)
        return self.child.wait_ready()

    async def first_address(self) -> str:
        if address := await self.address():
            return address
        status = await self._exit()
        if status < 0:
            raise FatalError(
                f"a shard was killed by signal {-status} while it loaded; is there enough memory?"
            )
        raise click.exceptions.Exit(1)  # it has said why

    async def keep_alive(self, address: str, pool: ShardPool) -> None:
        """A successor takes the same port if it can.

        Requests that are pinned to the address then find it.
        """
        pool.add(address)
        delay, successor = FIRST_DELAY, address
        while True:
            began = time.monotonic()
            status = await self._exit(pool.shards[address] if successor else None)
            if time.monotonic() - began > HEALTHY_SECONDS:
                delay = FIRST_DELAY
            log.warning(
                "shard %s exited with status %d; restarting it in %g s", address, status, delay
            )
            await asyncio.sleep(delay)
            delay = min(2 * delay, LONGEST_DELAY)
            port = int(address.rpartition(":")[2]) if successor else 0
            self.child = Child("shard", self._flags | {"port": port}, self._environment)
            successor = await self.address() or ""
            if successor not in ("", address):
                pool.remove(address)
                address = successor
                pool.add(address)

    async def _exit(self, shard: Shard | None = None) -> int:
        """Waits for the shard to exit, and returns its status.

        A shard whose front process hangs is killed. It cannot end itself, and would keep its GPUs.
        """
        silent_ticks, heard = 0, None
        while (status := self.child.process.poll()) is None:
            await asyncio.sleep(TICK)
            if shard:
                silent_ticks = silent_ticks + 1 if shard.last_heard == heard else 0
                heard = shard.last_heard
                if silent_ticks * TICK > max(self._flags["step_timeout"], SHORTEST_SILENCE):
                    self.child.process.kill()
        self.child.stop()
        return status


async def supervise(
    fleet: FleetOptions, flags: dict[str, Any], api_key: str | None, pool: ShardPool
) -> None:
    secret = {"DEMASK_API_KEY": api_key} if api_key else {}  # not a flag, which any user could read
    # Every shard loads this commit, even one that is restarted after the branch has moved.
    commit = await resolve_revision_async(flags.get("model"), flags.get("revision"))
    flags = flags | {"revision": commit}
    metrics_port = flags.get("metrics_port")
    environments = await asyncio.to_thread(_environments, fleet, flags)
    shards = []
    for index, environment in enumerate(environments):
        # The shards' metrics ports follow the router's. None (no port) and 0 (any) pass as they
        # are.
        own_port = metrics_port + 1 + index if metrics_port else metrics_port
        own_flags = flags | {"port": 0, "metrics_port": own_port}
        shards.append(Supervised(own_flags, environment | secret))
    try:
        addresses = await asyncio.gather(*(shard.first_address() for shard in shards))
        await first_of(
            *(
                shard.keep_alive(address, pool)
                for shard, address in zip(shards, addresses, strict=True)
            )
        )
    finally:
        await asyncio.gather(*(asyncio.to_thread(shard.child.stop) for shard in shards))


def _environments(fleet: FleetOptions, flags: dict[str, Any]) -> list[dict[str, str]]:
    if fleet == FleetOptions():
        return [{}]  # counting the GPUs takes seconds
    gpus = [] if flags["device"] == "cpu" else visible_gpus()
    if fleet.first_gpu and not gpus:
        raise StartupError(f"--first-gpu {fleet.first_gpu} needs GPUs, and none is in use")
    ranks = 1 if flags["ranks_share_gpu"] else flags["tp"]
    return shard_environments(gpus, shards=fleet.dp, ranks=ranks, first_gpu=fleet.first_gpu)
