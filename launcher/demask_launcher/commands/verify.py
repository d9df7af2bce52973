"""`demask verify`."""

from typing import Any

import click

from demask_common.logs import LogOptions, configure_logging
from demask_common.settings import Settings
from demask_launcher.flags import collect, flags, given
from demask_shard.server.options import ShardConfig, ShardOptions
from demask_shard.verifying.options import VerifyOptions


@click.command()
@flags(VerifyOptions, ShardOptions)
@flags(LogOptions, log_level="warning")
@flags(Settings, unset=True)
def verify(**values: Any) -> None:
    """Check the engine against a reference, layer by layer and on a short generation.

    Give the flags that the shard will get. The exit status is 1 if they differ.
    """
    from demask_shard.verifying.verification import Verification  # It loads torch.

    logs = collect(LogOptions, values)
    configure_logging("verify", logs)
    config = ShardConfig(collect(ShardOptions, values), logs, given(Settings, values))
    if not Verification(config, collect(VerifyOptions, values), click.echo).run():
        raise click.exceptions.Exit(1)
