"""One run: all cases under one combination of settings."""

import secrets
import time
from dataclasses import dataclass, replace
from typing import IO, Any, NamedTuple

import click

from demask import DemaskError
from demask_launcher.batch.answering import Answerer
from demask_launcher.batch.checking import check_flags
from demask_launcher.batch.parsing import Defaults
from demask_launcher.batch.records import Record
from demask_launcher.batch.report import Report
from demask_launcher.batch.server import Server
from demask_launcher.connection import Connection
from demask_launcher.evaluation.cases import LABELS, Case
from demask_launcher.evaluation.grading import answer_of
from demask_launcher.models import ServedModel, find_model

SERVER_WAIT = 30.0  # seconds


class Run(NamedTuple):
    settings: dict[str, Any]  # those that are swept
    defaults: Defaults
    model: ServedModel


@dataclass
class Tally:
    total: int
    right: int = 0
    failed: int = 0  # These count as wrong too.
    tokens: int = 0
    steps: int = 0
    seconds: float = 0.0

    @property
    def tokens_per_step(self) -> float | None:
        """The SGLang engine does not tell its steps."""
        return self.tokens / self.steps if self.steps else None

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.seconds


def prepare_run(
    settings: dict[str, Any], defaults: Defaults, cases: list[Case], connection: Connection
) -> Run:
    """Raises if the server would refuse these settings, alone or with those of a line."""
    options = defaults.options | settings
    with connection.client() as client:
        model = find_model(client, options["model"])
    if model.info.has_cache_salt and not options["cache_salt"]:
        # Otherwise later runs would find the prompts in the prefix cache, and seem faster.
        options["cache_salt"] = secrets.token_hex(8)
    defaults = replace(defaults, options=options)
    check_flags(defaults, model.info)
    for case in cases:
        if not case.own_options or case.own_options.get("model") not in (None, model.name):
            continue
        try:
            check_flags(replace(defaults, options=options | case.own_options), model.info)
        except DemaskError as error:
            raise click.ClickException(f"line {case.line.number}: {error.message}") from None
    return Run(settings, defaults, model)


async def evaluate(
    run: Run, cases: list[Case], connection: Connection, concurrency: int, output: IO[bytes]
) -> Tally:
    """Writes a batch's records, each with `correct`."""
    tally = Tally(total=len(cases))
    expectations = {case.line.number: case.expectation for case in cases}
    report = Report(output, tally.total)

    def grade(record: Record) -> None:
        expectation = expectations[record["line"]]
        is_correct = "error" not in record and expectation.is_met_by(answer_of(record))
        report.write(record | {"correct": is_correct})
        tally.right += is_correct
        if "error" in record:
            tally.failed += 1
        else:
            tally.tokens += record["usage"]["completion_tokens"]
            tally.steps += record["steps"]

    async with Server(connection.async_client, run.model, SERVER_WAIT) as server:
        answerer = Answerer(
            server, run.defaults, json_lines=True, concurrency=concurrency, labels=LABELS
        )
        with report:
            began = time.perf_counter()
            await answerer.answer_all([case.line for case in cases], grade)
            tally.seconds = time.perf_counter() - began
    return tally
