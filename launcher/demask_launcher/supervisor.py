"""The shard of `demask serve`."""

import asyncio
from typing import Any

import click

from demask_launcher.child import Child
from demask_router.shards import ShardPool


async def supervise(shard_flags: dict[str, Any], pool: ShardPool) -> None:
    child = Child("shard", {**shard_flags, "port": 0})
    try:
        if address := await asyncio.to_thread(child.wait_ready):
            pool.add(address)
        await asyncio.to_thread(child.process.wait)
        raise click.exceptions.Exit(1)  # the shard has said why
    finally:
        await asyncio.to_thread(child.stop)
