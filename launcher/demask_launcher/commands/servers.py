"""`demask serve`, `shard` and `router`."""

import logging
import os
import secrets
import signal
from collections.abc import Callable
from dataclasses import fields
from functools import partial
from typing import Any

import click
import uvloop

from demask_common.errors import StartupError
from demask_common.listener import ListenOptions
from demask_common.logs import LogOptions, configure_logging
from demask_common.settings import Settings
from demask_common.tracing import TraceOptions
from demask_launcher.child import READY_LINE
from demask_launcher.flags import KNOWN_VARIABLES, collect, flag, flags, given, is_service_link
from demask_launcher.key_copy import KeyFileCopy
from demask_launcher.local_shards import FleetOptions, run_shards
from demask_launcher.supervisor import Policy, Supervisor
from demask_router.discovery import discover
from demask_router.options import RouterOptions, ShardAccess
from demask_router.pool import ShardPool
from demask_router.server import Membership, run_router
from demask_shard.server.front import run_shard
from demask_shard.server.options import NodeOptions, ShardConfig, ShardOptions

log = logging.getLogger(__name__)

KEY_FILES = ("api_key_file", "admin_key_file")
GUARDS = ("api_key", "api_key_file", "tenant_file", "tls_client_ca")


@click.command()
@flags(ShardOptions, FleetOptions, ListenOptions, RouterOptions, LogOptions)
@flags(Settings, unset=True)
def serve(**values: Any) -> None:
    """Run a router and its shards on this machine.

    Decoding flags, from --temperature on, change the defaults for requests.
    """
    if values["role"] == "prefill":
        raise click.UsageError("--role prefill is for `demask shard`: here no shard would decode")
    shard_flags = given(ShardOptions, values) | given(LogOptions, values) | given(Settings, values)
    shard_flags |= given(TraceOptions, values)
    shard_flags["metrics_port"] = values["metrics_port"]
    shard_flags["log_requests"] = False
    # A guarded router's shards need a key too, or another user of the machine could go round it.
    is_guarded = any(values[name] for name in GUARDS)
    key = secrets.token_hex() if is_guarded else None
    # The shards also accept the operator's keys, which `demask profile` sends.
    shard_keys = {
        "DEMASK_API_KEY": ",".join(filter(None, [key, values["api_key"]])),
        "DEMASK_ADMIN_KEY": values["admin_key"] or "",
    }
    key_files = {name: KeyFileCopy(values[name]) for name in KEY_FILES if values[name]}
    supervisor = Supervisor(Policy(restarts=True))

    async def membership(pool: ShardPool) -> None:
        for name, key_file in key_files.items():
            key_file.update()
            shard_flags[name] = key_file.path
        await run_shards(supervisor, collect(FleetOptions, values), shard_flags, shard_keys, pool)

    def reload_shards() -> None:
        for key_file in key_files.values():
            key_file.update()
        supervisor.reload()

    _run_router(values, ShardAccess(shard_api_key=key), membership, on_reload=reload_shards)


@click.command()
@flags(ShardOptions, NodeOptions, ListenOptions, LogOptions, port=50052)
@flags(Settings, unset=True)
def shard(**values: Any) -> None:
    """Run one model replica, for routers to use.

    Decoding flags, from --temperature on, change the defaults for requests.
    """
    on_ready = _begin("shard", values)
    config = ShardConfig(
        collect(ShardOptions, values),
        collect(LogOptions, values),
        given(Settings, values),
        collect(NodeOptions, values),
    )
    uvloop.run(run_shard(collect(ListenOptions, values), config, on_ready))


def _addresses(
    context: click.Context, parameter: click.Parameter, entries: tuple[str, ...]
) -> list[str]:
    addresses = []
    for entry in entries:
        # An entry with no address in it is kept, so that it is refused below.
        addresses += entry.replace(",", " ").split() or [entry]
    for address in addresses:
        host, _, port = address.rpartition(":")
        if not (host and "/" not in host and port.isdecimal() and 0 < int(port) < 65536):
            raise click.BadParameter(f"{address!r} is not of the form HOST:PORT")
    return addresses


@click.command()
@flag(
    "shard",
    multiple=True,
    metavar="HOST:PORT",
    callback=_addresses,
    help="A shard's address; repeatable.",
)
@flag(
    "shard_dns",
    multiple=True,
    metavar="NAME:PORT",
    callback=_addresses,
    help="A name whose addresses are shards.",
)
@flags(ListenOptions, RouterOptions, ShardAccess, LogOptions)
def router(shard: list[str], shard_dns: list[str], **values: Any) -> None:
    """Run a router in front of shards."""
    if not (shard or shard_dns):
        raise click.UsageError("give --shard or --shard-dns")
    _run_router(values, collect(ShardAccess, values), partial(discover, shard, shard_dns))


def _run_router(
    values: dict[str, Any],
    access: ShardAccess,
    membership: Membership,
    on_reload: Callable[[], None] = lambda: None,
) -> None:
    on_ready = _begin("router", values)
    listen = collect(ListenOptions, values)
    options = collect(RouterOptions, values)
    uvloop.run(run_router(listen, options, access, membership, on_ready, on_reload))


def prepare_process(command: click.Command, arguments: list[str]) -> None:
    """Sets up a server's log before its flags are checked, so that complaints have its format."""
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # until the server has something to reload
    lenient = command.make_context(
        command.name, list(arguments), resilient_parsing=True, ignore_unknown_options=True
    )
    valid = {
        field.name: lenient.params[field.name]
        for field in fields(LogOptions)
        if isinstance(lenient.params.get(field.name), str | bool)
    }
    role = "shard" if command is shard else "router"
    configure_logging(role, LogOptions(**valid), own_stderr=True)


def _begin(role: str, values: dict[str, Any]) -> Callable[[str], None]:
    """Sets the process up, and returns what announces that it is ready."""
    for name in [f"DEMASK_{guard.upper()}" for guard in (*GUARDS, "dist_key")]:
        # Other empty variables count as unset, which here would open the door.
        if os.environ.get(name) == "":
            raise StartupError(f"{name} is set but empty")
    for name in sorted(filter(is_service_link, KNOWN_VARIABLES)):
        log.warning("%s is ignored: it holds the URL of a Kubernetes Service, not a port", name)
    # One write, where print may take two: a parent closes the pipe as soon as it has read
    # something.
    return lambda address: click.echo(READY_LINE.format(role=role) + address)
