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

log = logging.getLogger(__name__)

FIRST_DELAY, LONGEST_DELAY = 0.5, 30.0  # seconds before a restart; doubles until a shard lives for HEALTHY_SECONDS
HEALTHY_SECONDS = 60.0
SHORTEST_SILENCE = 5.0  # a router may take a second or two to reconnect
TICK = 0.1


@dataclass(frozen=True, kw_only=True)
class FleetOptions:
    dp: int = option(1, "Shards, each a copy of the model on --tp GPUs of its own.", low=1, high=256)
    first_gpu: int = option(0, "The first of the visible GPUs to use.", low=0)


class Supervised:
    """One shard, and its successors."""

    def __init__(self, flags: dict[str, Any], environment: dict[str, str]) -> None:
        self._flags, self._environment = flags, environment
        self.child = Child("shard", flags, environment)

    async def address(self) -> str | None:
        """None if it exits before it is ready. A thread that waited for it would be one fewer for tokenizing."""
        assert self.child.process.stdout
        spoke, loop, descriptor = asyncio.Event(), asyncio.get_running_loop(), self.child.process.stdout.fileno()
        loop.add_reader(descriptor, spoke.set)
        try:
            await spoke.wait()
        finally:
            loop.remove_reader(descriptor)
        return self.child.wait_ready()

    async def first_address(self) -> str:
        if address := await self.address():
            return address
        if (status := await self._exit()) < 0:
            raise FatalError(f"a shard was killed by signal {-status} while it loaded; is there enough memory?")
        raise click.exceptions.Exit(1)  # it has said why

    async def keep_alive(self, address: str, pool: ShardPool) -> None:
        """A successor takes the same port if it can, so that requests pinned to the address find it."""
        pool.add(address)
        delay, successor = FIRST_DELAY, address
        while True:
            began = time.monotonic()
            status = await self._exit(pool.shards[address] if successor else None)
            if time.monotonic() - began > HEALTHY_SECONDS:
                delay = FIRST_DELAY
            log.warning("shard %s exited with status %d; restarting it in %g s", address, status, delay)
            await asyncio.sleep(delay)
            delay = min(2 * delay, LONGEST_DELAY)
            port = int(address.rpartition(":")[2]) if successor else 0
            self.child = Child("shard", self._flags | {"port": port}, self._environment)
            successor = await self.address() or ""
            if successor not in ("", address):
                pool.remove(address)
                pool.add(address := successor)

    async def _exit(self, shard: Shard | None = None) -> int:
        """Kills one whose front process hangs, as it then cannot end itself and would keep its GPUs."""
        silent_ticks, heard = 0, None
        while (status := self.child.process.poll()) is None:
            await asyncio.sleep(TICK)
            if shard:
                silent_ticks, heard = silent_ticks + 1 if shard.last_heard == heard else 0, shard.last_heard
                if silent_ticks * TICK > max(self._flags["step_timeout"], SHORTEST_SILENCE):
                    self.child.process.kill()
        self.child.stop()
        return status


async def supervise(fleet: FleetOptions, flags: dict[str, Any], api_key: str | None, pool: ShardPool) -> None:
    secret = {"DEMASK_API_KEY": api_key} if api_key else {}  # not a flag, which any user could read
    metrics_port = flags.get("metrics_port")
    shards = [
        Supervised(flags | {"port": 0, "metrics_port": metrics_port and metrics_port + 1 + index}, environment | secret)
        for index, environment in enumerate(await asyncio.to_thread(_environments, fleet, flags))
    ]
    try:
        addresses = await asyncio.gather(*(shard.first_address() for shard in shards))
        await first_of(*(shard.keep_alive(address, pool) for shard, address in zip(shards, addresses, strict=True)))
    finally:
        await asyncio.gather(*(asyncio.to_thread(shard.child.stop) for shard in shards))


def _environments(fleet: FleetOptions, flags: dict[str, Any]) -> list[dict[str, str]]:
    if fleet == FleetOptions():
        return [{}]  # counting the GPUs takes seconds
    gpus = [] if flags["device"] == "cpu" else visible_gpus()
    if fleet.first_gpu and not gpus:
        raise StartupError(f"--first-gpu {fleet.first_gpu} needs GPUs, and none is in use")
    return shard_environments(gpus, fleet.dp, 1 if flags["ranks_share_gpu"] else flags["tp"], fleet.first_gpu)
