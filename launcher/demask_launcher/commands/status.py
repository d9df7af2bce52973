"""`demask status`."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import click
from rich.console import Console
from rich.table import Table
from rich.text import Text

from demask.v1 import inference_pb2 as pb
from demask_launcher.connection import Connection
from demask_launcher.flags import collect, flag, flags

MODEL_FIELDS = (
    *("name", "family", "dtype", "quantization"),
    *("context_length", "revision", "weights_version"),
)
WIDE_COLUMNS = 1000  # No cell is cut or folded to fit a terminal, so that rows can be searched.


@click.command()
@flag("json", is_flag=True, help="Print one JSON object in place of the tables.")
@flag(
    "timeout",
    type=click.FloatRange(0, min_open=True),
    default=10.0,
    show_default=True,
    help="Seconds to wait for the router.",
)
@flags(Connection)
def status(timeout: float, **values: Any) -> None:
    """Show a router's models and shards, with their load, KV use and versions."""
    connection = collect(Connection, values)
    with connection.client() as client:
        response = client.status(timeout=timeout)
    if values["json"]:
        click.echo(json.dumps(_report(connection.address, response), indent=2))
    else:
        _print_tables(connection.address, response)


def _report(address: str, response: pb.GetStatusResponse) -> dict[str, Any]:
    return {
        "router": {
            "address": address,
            "release": response.release,
            "draining": response.draining,
            "in_flight": response.in_flight,
            "max_requests": response.max_requests,
            "stale_credentials": response.stale_credentials,
        },
        "models": [
            {name: getattr(info, name) for name in MODEL_FIELDS} for info in response.models
        ],
        "shards": [
            {name: getattr(shard, name) for name in shard.DESCRIPTOR.fields_by_name}
            for shard in response.shards
        ],
    }


def _print_tables(address: str, response: pb.GetStatusResponse) -> None:
    console = Console(highlight=False, markup=False, emoji=False, width=WIDE_COLUMNS)
    ready = sum(shard.ready for shard in response.shards)
    draining = ", draining" if response.draining else ""
    console.print(
        f"Router {address}, demask {response.release}{draining}: {response.in_flight} requests in "
        f"flight, {ready} of {len(response.shards)} shards ready"
    )
    if response.stale_credentials:
        console.print(
            "A changed key, tenant or certificate file is bad; the router's log says why."
        )
    for rows in (map(_model_row, response.models), map(_shard_row, response.shards)):
        if table := _table_of(list(rows)):
            console.print()
            console.print(table)
    for shard in response.shards:
        if shard.problem:
            console.print(f"\n{shard.address} is {shard.state}: {_printable(shard.problem)}")


def _model_row(info: pb.ModelInfo) -> dict[str, object]:
    return {
        "Model": info.name,
        "Family": info.family,
        "Dtype": info.dtype,
        "Quantization": info.quantization,
        "Context": info.context_length,
        "Revision": info.revision[:12],
        "Weights": info.weights_version,
    }


def _shard_row(shard: pb.ShardInfo) -> dict[str, object]:
    load = {"Running": shard.running, "Waiting": shard.waiting, "KV": f"{shard.kv_use:.0%}"}
    has_answered = bool(shard.model)
    packed = "yes" if shard.packs_weights else "no"
    return {
        "Shard": shard.address,
        "Model": shard.model,
        "State": shard.state,
        "Role": shard.role,
        **(dict.fromkeys(load, "") if shard.state == "unavailable" else load),
        "Weights": shard.weights_version,
        "Packed": packed if has_answered else "",
        "Engine": shard.engine,
        "Release": shard.release,
    }


def _table_of(rows: Sequence[Mapping[str, object]]) -> Table | None:
    if not rows:
        return None
    table = Table(*rows[0], box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(_printable(str(cell)) or "-") for cell in row.values()))
    return table


def _printable(text: str) -> str:
    """Names and errors come from other machines, and must not steer the terminal."""
    return "".join(character if character.isprintable() else " " for character in text)
