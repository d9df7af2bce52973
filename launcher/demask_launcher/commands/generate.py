"""`demask generate`."""

import sys
from dataclasses import fields
from typing import Any

import click
from click.core import ParameterSource

from demask_common.settings import Settings
from demask_common.text import decode_text
from demask_launcher.batch.options import BatchOptions
from demask_launcher.commands.request_flags import defaults_of, request_flags
from demask_launcher.connection import Connection
from demask_launcher.flags import collect, flag, flags
from demask_launcher.models import find_model


@click.command()
@click.argument("prompt", required=False)
@request_flags
@flag(
    "input",
    metavar="FILE",
    help="Answer each line of a JSON Lines or text file, or of standard input if it is -.",
)
@flags(BatchOptions, Connection)
@flags(Settings, unset=True)
def generate(prompt: str | None, **values: Any) -> None:
    """Answer PROMPT, or standard input if it is "-"; or else each line of --input.

    For PROMPT, a terminal shows each block being unmasked, and a pipe gets plain text. For --input,
    the answers are JSON Lines in the order of the input.
    """
    from demask_launcher.batch.run import run_batch
    from demask_launcher.display import show_answer

    defaults = defaults_of(values)
    if (prompt is None) == (values["input"] is None):
        raise click.UsageError("give either PROMPT or --input")
    connection = collect(Connection, values)
    if prompt is None:
        run_batch(values["input"], collect(BatchOptions, values), defaults, connection)
        return
    _refuse_batch_flags()
    request = defaults.prompt_for(_read_input() if prompt == "-" else prompt)
    with connection.client() as client:
        if values["model"]:
            find_model(client, values["model"], values["timeout"])
        show_answer(client, request, **defaults.options)


def _refuse_batch_flags() -> None:
    """Their variables pass: DEMASK_CONCURRENCY may be set for `demask bench`."""
    for declared in fields(BatchOptions):
        source = click.get_current_context().get_parameter_source(declared.name)
        if source is ParameterSource.COMMANDLINE:
            raise click.UsageError(f"--{declared.name.replace('_', '-')} needs --input")


def _read_input() -> str:
    try:
        return decode_text(sys.stdin.buffer.read()).removesuffix("\n")
    except UnicodeError as error:
        raise click.ClickException(f"standard input is neither UTF-8 nor UTF-16: {error}") from None
