import difflib
import logging
import os
from typing import Any

import click

from demask import DemaskError
from demask_common.errors import FatalError
from demask_common.logs import logs_as_json
from demask_launcher.child import begin_as_child, report_failure
from demask_launcher.commands.bench import bench
from demask_launcher.commands.evaluate import compare, evaluate_command
from demask_launcher.commands.generate import generate
from demask_launcher.commands.profile import profile
from demask_launcher.commands.servers import prepare_process, router, serve, shard
from demask_launcher.commands.status import status
from demask_launcher.commands.tune import tune
from demask_launcher.commands.verify import verify
from demask_launcher.flags import KNOWN_VARIABLES, is_service_link


class Commands(click.Group):
    def resolve_command(self, context: click.Context, arguments: list[str]) -> Any:
        name, command, rest = super().resolve_command(context, arguments)
        if command in (serve, shard, router):
            prepare_process(command, rest)
        return name, command, rest

    def invoke(self, context: click.Context) -> Any:
        begin_as_child()
        try:
            return super().invoke(context)
        except click.UsageError as error:
            parameter = error.param if isinstance(error, click.BadParameter) else None
            flags = parameter.opts if parameter else []
            report_failure(FatalError(error.format_message(), flags=flags))
            if logs_as_json():
                logging.getLogger(__name__).error("%s", error.format_message())
                raise click.exceptions.Exit(error.exit_code) from None
            raise
        except (FatalError, DemaskError) as error:
            report_failure(error if isinstance(error, FatalError) else FatalError(str(error)))
            if logs_as_json():
                logging.getLogger(__name__).error("%s", error)
                raise click.exceptions.Exit(1) from None
            raise click.ClickException(str(error)) from None


@click.group(
    cls=Commands,
    commands=[
        serve,
        shard,
        router,
        status,
        generate,
        evaluate_command,
        compare,
        bench,
        profile,
        tune,
        verify,
    ],
)
@click.version_option(package_name="demask")
def main() -> None:
    """Serve diffusion language models over gRPC.

    Every flag is also an environment variable: --max-running is DEMASK_MAX_RUNNING.
    """
    for name in sorted(os.environ.keys() - KNOWN_VARIABLES):
        if not name.startswith("DEMASK_") or is_service_link(name):
            continue
        meant = difflib.get_close_matches(name, KNOWN_VARIABLES, n=1, cutoff=0.9)
        if meant:
            click.echo(f"Warning: {name} is not a setting; did you mean {meant[0]}?", err=True)
