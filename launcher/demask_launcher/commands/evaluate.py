"""`demask eval` and `demask compare`."""

import asyncio
import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any
from urllib.parse import quote

import click

from demask_common.settings import Settings
from demask_launcher.batch.server import ServerLostError
from demask_launcher.commands.request_flags import defaults_of, request_flags
from demask_launcher.connection import Connection
from demask_launcher.evaluation import comparing
from demask_launcher.evaluation.cases import read_cases
from demask_launcher.evaluation.grading import MATCHES, wilson_interval
from demask_launcher.evaluation.running import Tally, evaluate, prepare_run
from demask_launcher.evaluation.summary import Table, chart
from demask_launcher.evaluation.sweep import label_of, runs_of
from demask_launcher.flags import collect, flag, flags


@click.command("eval")
@flag(
    "input",
    required=True,
    metavar="FILE",
    help="JSON Lines as for a batch, each with the key 'expected'; - is standard input.",
)
@flag(
    "sweep",
    multiple=True,
    metavar="NAME=A,B",
    help="A setting and the values to try. If it is repeated, every combination runs.",
)
@flag(
    "match",
    type=click.Choice(list(MATCHES)),
    default="exact",
    show_default=True,
    help="How an answer meets 'expected'. 'number' compares their last numbers.",
)
@flag(
    "output",
    type=click.Path(file_okay=False, path_type=Path),
    help="A folder for each run's answers, as batch output.",
)
@flag(
    "concurrency",
    type=click.IntRange(1, 4096),
    default=64,
    show_default=True,
    help="Most requests in flight.",
)
@flag("json", is_flag=True, help="Print a line of JSON for each run, and no table.")
@request_flags
@flags(Connection)
@flags(Settings, unset=True)
def evaluate_command(**values: Any) -> None:
    """Measure accuracy and speed on your own prompts, over a sweep of settings."""
    connection, defaults = collect(Connection, values), defaults_of(values)
    sweep = runs_of(values["sweep"], click.get_current_context())
    cases = read_cases(values["input"], values["match"], defaults, swept=sweep[0].keys())
    runs = [prepare_run(settings, defaults, cases, connection) for settings in sweep]

    table = Table([label_of(settings) for settings in sweep], len(cases))
    tallies = []
    for index, run in enumerate(runs):
        with _open_output(values["output"], run.settings, values["input"]) as output:
            if index == 0 and not values["json"]:
                click.echo(table.heading())
            try:
                tally = asyncio.run(evaluate(run, cases, connection, values["concurrency"], output))
            except (ServerLostError, OSError) as error:
                raise click.ClickException(f"run {index + 1} stopped: {error}") from None
        click.echo(_as_json(run.settings, tally) if values["json"] else table.row(index, tally))
        tallies.append(tally)
    if len(tallies) > 1 and not values["json"]:
        click.echo(f"\n{chart(tallies)}")
    if failed := sum(tally.failed for tally in tallies):
        raise click.ClickException(f"{failed} request(s) failed, and count as wrong")


def _open_output(folder: Path | None, settings: dict[str, Any], source: str) -> IO[bytes]:
    if folder is None:
        return Path(os.devnull).open("wb")
    # A model's name may hold a slash.
    path = folder / (quote(label_of(settings), safe="= ").replace(" ", ",") + ".jsonl")
    try:
        if source != "-" and path.exists() and path.samefile(source):
            raise click.UsageError(f"the output {path} is the input file; give another --output")
        folder.mkdir(parents=True, exist_ok=True)
        return path.open("wb")
    except OSError as error:
        raise click.ClickException(f"cannot write {path}: {error.strerror}") from None


def _as_json(settings: dict[str, Any], tally: Tally) -> str:
    figures = {
        "accuracy": tally.right / tally.total,
        "interval": wilson_interval(tally.right, tally.total),
        "tokens_per_step": tally.tokens_per_step,
        "tokens_per_second": tally.tokens_per_second,
    }
    return json.dumps({"settings": settings} | figures | asdict(tally))


@click.command()
@click.argument("a", type=click.File("rb"))
@click.argument("b", type=click.File("rb"))
def compare(a: IO[bytes], b: IO[bytes]) -> None:
    """List the answers that went from right to wrong between runs A and B, and back.

    Both are files of `demask eval --output`. For plain batch outputs, it lists those that differ.
    """
    before, after = (comparing.read_records(file.name, file.read()) for file in (a, b))
    for line in comparing.compare(before, after):
        click.echo(line)
