"""`demask serve`, `shard` and `router`."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

import click

from demask_common.listener import ListenOptions
from demask_common.logs import LogOptions, configure_logging
from demask_common.settings import Settings
from demask_launcher.child import READY_LINE, exit_with_parent
from demask_launcher.flags import collect, flag, flags, given
from demask_router.options import RouterOptions
from demask_shard.server.options import ShardConfig, ShardOptions


@click.command()
@flags(ListenOptions, ShardOptions, RouterOptions, LogOptions)
@flags(Settings, unset=True)
def serve(**values: Any) -> None:
    """Run a router and a shard on this machine.

    Decoding flags, from --temperature on, change the defaults for requests.
    """
    from demask_launcher.supervisor import supervise
    from demask_router.server import run_router

    on_ready = _begin("router", values)
    shard_flags = given(ShardOptions, values) | given(LogOptions, values) | given(Settings, values)
    membership = partial(supervise, shard_flags)
    asyncio.run(run_router(collect(ListenOptions, values), collect(RouterOptions, values), membership, on_ready))


@click.command()
@flags(ListenOptions, ShardOptions, LogOptions, port=50052)
@flags(Settings, unset=True)
def shard(**values: Any) -> None:
    """Run one model replica, for routers to use.

    Decoding flags, from --temperature on, change the defaults for requests.
    """
    from demask_shard.server.front import run_shard

    on_ready = _begin("shard", values)
    config = ShardConfig(collect(ShardOptions, values), collect(LogOptions, values), given(Settings, values))
    asyncio.run(run_shard(collect(ListenOptions, values), config, on_ready))


@click.command()
@flag("shard", multiple=True, required=True, metavar="HOST:PORT", help="A shard's address; repeatable.")
@flags(ListenOptions, RouterOptions, LogOptions)
def router(shard: tuple[str, ...], **values: Any) -> None:
    """Run a router in front of running shards."""
    from demask_router.discovery import follow_addresses
    from demask_router.server import run_router

    on_ready = _begin("router", values)
    addresses = [address for entry in shard for address in entry.replace(",", " ").split() or [entry]]
    for address in addresses:
        host, _, port = address.rpartition(":")
        if not (host and port.isdecimal() and 0 < int(port) < 65536):
            raise click.BadParameter(f"{address!r} is not of the form HOST:PORT", param_hint="--shard")
    membership = partial(follow_addresses, addresses)
    asyncio.run(run_router(collect(ListenOptions, values), collect(RouterOptions, values), membership, on_ready))


def _begin(role: str, values: dict[str, Any]) -> Callable[[str], None]:
    """Sets the process up, and returns what announces that it is ready."""
    configure_logging(role, collect(LogOptions, values))
    exit_with_parent()
    return lambda address: print(READY_LINE.format(role=role) + address, flush=True)
