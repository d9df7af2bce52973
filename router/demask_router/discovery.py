"""Where a router finds its shards."""

import asyncio
from collections.abc import Sequence

from demask_router.shards import ShardPool


async def follow_addresses(addresses: Sequence[str], pool: ShardPool) -> None:
    for address in dict.fromkeys(addresses):
        pool.add(address)
    await asyncio.Future()
