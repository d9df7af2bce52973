"""`demask profile`."""

import time
from typing import Any

import click

from demask.channels import key_metadata, open_channel
from demask.errors import translating_errors
from demask.v1 import shard_pb2
from demask.v1.shard_pb2_grpc import ShardStub
from demask_launcher.connection import Connection
from demask_launcher.flags import collect, flag, flags


@click.command()
@flag(
    "seconds",
    type=click.FloatRange(0, 3600),
    default=2.0,
    show_default=True,
    help="How long to record.",
)
@flags(Connection, address="localhost:50052")
def profile(seconds: float, **values: Any) -> None:
    """Record a PyTorch profile on a shard that has --profile-dir, and print the trace's path
    there.
    """
    connection = collect(Connection, values)
    with (
        open_channel(connection.address, connection.tls_settings()) as channel,
        translating_errors(),
    ):
        shard, metadata = ShardStub(channel), key_metadata(connection.api_key)
        shard.StartProfile(shard_pb2.StartProfileRequest(), metadata=metadata)
        try:
            time.sleep(seconds)
        finally:
            click.echo(shard.StopProfile(shard_pb2.StopProfileRequest(), metadata=metadata).path)
