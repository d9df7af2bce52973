"""Where a router finds its shards.

It has a fixed list, and DNS names that stand for all their addresses.
"""

import asyncio
import logging
import socket
from collections.abc import Sequence

from demask_common.listener import join_address
from demask_router.pool import ShardPool

log = logging.getLogger(__name__)

LOOKUP_SECONDS = 1.0


async def discover(addresses: Sequence[str], names: Sequence[str], pool: ShardPool) -> None:
    for address in dict.fromkeys(addresses):
        pool.add(address)
    followers = [_follow_name(name, pool) for name in dict.fromkeys(names)]
    forever: asyncio.Future[None] = asyncio.Future()
    await asyncio.gather(forever, *followers)


async def _follow_name(name: str, pool: ShardPool) -> None:
    host, _, port = name.rpartition(":")
    members: set[str] = set()
    failing = False
    while True:
        try:
            records = await asyncio.get_running_loop().run_in_executor(
                None, _look_up, host, int(port)
            )
        except (OSError, UnicodeError) as error:
            # The members stay: an outage of DNS says nothing about them, and their own health is
            # watched anyway.
            if not failing:
                log.warning("cannot look up %s: %s", host, error)
            failing = True
        else:
            failing = False
            for address in members - records:
                log.info("shard %s has left %s", address, host)
                pool.remove(address)
            added = records - pool.shards.keys()
            for address in sorted(added):
                pool.add(address, server_name=host)
            members = (members & records) | added
        await asyncio.sleep(LOOKUP_SECONDS)


def _look_up(host: str, port: int) -> set[str]:
    """Returns addresses of one family only, so that a shard with both kinds counts once."""
    records = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    family = min(record[0] for record in records)  # IPv4 if there is any
    return {join_address(str(record[4][0]), port) for record in records if record[0] == family}
