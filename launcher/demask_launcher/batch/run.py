"""One batch, from opening its files to its exit status."""

import asyncio
import errno
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import click

from demask import DemaskError, Reason
from demask_launcher.batch.answering import Answerer
from demask_launcher.batch.checking import check_flags
from demask_launcher.batch.lines import Line
from demask_launcher.batch.options import BatchOptions
from demask_launcher.batch.parsing import Defaults
from demask_launcher.batch.reading import holds_json_lines, read_lines
from demask_launcher.batch.records import Record
from demask_launcher.batch.report import Report
from demask_launcher.batch.resuming import EarlierOutput, locked
from demask_launcher.batch.server import Server, ServerLostError
from demask_launcher.connection import Connection
from demask_launcher.models import ServedModel, find_model

SIGNALLED = 128  # Shells add a signal's number to this for the exit status.


def run_batch(
    source: str, options: BatchOptions, defaults: Defaults, connection: Connection
) -> None:
    if options.resume and options.output == "-":
        raise click.UsageError("--resume needs --output, the file to finish")
    lines = read_lines(source, options.output)
    if not lines:
        click.echo(f"Warning: --input {source} holds no requests", err=True)
    if options.input_format == "auto":
        json_lines = holds_json_lines(source, lines)
    else:
        json_lines = options.input_format == "jsonl"

    try:
        with locked(options.output) if options.resume else nullcontext():
            report = _write_answers(lines, json_lines, options, defaults, connection)
    except OSError as error:
        if error.errno == errno.EPIPE:
            raise  # as under `| head`; click exits quietly
        message = f"cannot write --output {options.output}: {error.strerror}"
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            message += f". {_how_to_resume(options.output)}"
        raise click.ClickException(message) from None
    if report.failed:
        raise click.ClickException(f"{report.failed} of {len(lines)} lines failed")


def _write_answers(
    lines: list[Line],
    json_lines: bool,
    options: BatchOptions,
    defaults: Defaults,
    connection: Connection,
) -> Report:
    earlier = EarlierOutput(options.output, lines, json_lines) if options.resume else None
    left = earlier.lines_left if earlier else lines
    # The server is asked first, so that a wrong address, key or flag does not empty an earlier
    # output.
    model = _choose_model(connection, defaults, earlier) if left or not earlier else None
    if model:
        check_flags(defaults, model.info)

    async def answer(write: Callable[[Record], None]) -> None:
        task = asyncio.current_task()
        assert task and model
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
        async with Server(connection.async_client, model, options.server_wait) as server:
            answerer = Answerer(server, defaults, json_lines, options.concurrency)
            await answerer.answer_all(left, write)

    with earlier.extending() if earlier else click.open_file(options.output, "wb") as output:
        report = Report(output, len(lines))
        for record in earlier.summaries if earlier else ():
            report.count(record)
        with _explaining_an_early_end(report, len(lines), options.output), report:
            if left:
                asyncio.run(answer(report.write))
    return report


def _choose_model(
    connection: Connection, defaults: Defaults, earlier: EarlierOutput | None
) -> ServedModel:
    """One model answers the whole batch, even if the router's default changes meanwhile."""
    asked_for = defaults.options.get("model")
    earlier_model = earlier.model if earlier else None
    try:
        with connection.client() as client:
            model = find_model(client, asked_for or earlier_model)
    except DemaskError as error:
        if error.reason != Reason.MODEL_NOT_FOUND or asked_for:
            raise
        advice = "It gave the earlier answers; to finish with another model, name it with --model"
        raise click.ClickException(f"{error}. {advice}") from None
    if earlier_model not in (None, model.name):
        click.echo(f"Warning: the earlier answers are by {earlier_model!r}", err=True)
    return model


@contextmanager
def _explaining_an_early_end(report: Report, total: int, output: str) -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, asyncio.CancelledError) as interruption:
        click.echo(_how_to_resume(output), err=True)
        click.echo(f"Interrupted with {report.written} of {total} lines written", err=True)
        by_keyboard = isinstance(interruption, KeyboardInterrupt)
        sys.exit(SIGNALLED + (signal.SIGINT if by_keyboard else signal.SIGTERM))
    except ServerLostError as error:
        raise click.ClickException(
            f"stopped with {report.written} of {total} lines written: {error}. "
            f"{_how_to_resume(output)}"
        ) from None


def _how_to_resume(output: str) -> str:
    if output == "-":
        return "To finish, run it again with --resume and an --output file that holds these records"
    return "To finish, run the same command again with --resume"
