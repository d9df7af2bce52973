"""One batch, from opening its files to its exit status."""

import asyncio
import errno
import os
import signal
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from demask.v1 import inference_pb2 as pb
from demask_common.checks import SPECS, resolve_decoding
from demask_launcher.batch.answering import Answerer
from demask_launcher.batch.lines import Line, is_json_lines, other_format, split_lines
from demask_launcher.batch.options import BatchOptions
from demask_launcher.batch.parsing import Defaults
from demask_launcher.batch.records import Record
from demask_launcher.batch.report import Report
from demask_launcher.batch.resuming import EarlierOutput
from demask_launcher.batch.server import Server, ServerLostError
from demask_launcher.connection import Connection
from demask_launcher.models import ServedModel, find_model

SIGNALLED = 128  # Shells add a signal's number to this for the exit status.


def run_batch(
    source: str, options: BatchOptions, defaults: Defaults, connection: Connection
) -> None:
    if options.resume and options.output == "-":
        raise click.UsageError("--resume needs --output, the file to finish")
    lines = _read(source, options.output)
    if not lines:
        click.echo(f"Warning: --input {source} holds no requests", err=True)
    if options.input_format == "auto":
        if problem := other_format(source, lines):
            raise click.ClickException(f"cannot read --input {source}: {problem}")
        json_lines = is_json_lines(source, lines)
    else:
        json_lines = options.input_format == "jsonl"
    earlier = EarlierOutput(options.output, lines, json_lines) if options.resume else None
    left = earlier.lines_left if earlier else lines
    # The server is asked first, so that a wrong address, key or flag does not empty an earlier
    # output.
    model = _choose_model(connection, defaults, earlier) if left or not earlier else None

    async def answer(write: Callable[[Record], None]) -> None:
        task = asyncio.current_task()
        assert task and model
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
        async with Server(connection.async_client, model, options.server_wait) as server:
            answerer = Answerer(server, defaults, json_lines, options.concurrency)
            await answerer.answer_all(left, write)

    try:
        with earlier.extending() if earlier else click.open_file(options.output, "wb") as output:
            report = Report(output, len(lines))
            for record in earlier.summaries if earlier else ():
                report.count(record)
            with _explaining_an_early_end(report, len(lines), options.output), report:
                if left:
                    asyncio.run(answer(report.write))
    except OSError as error:
        if error.errno == errno.EPIPE:
            raise  # as under `| head`; click exits quietly
        message = f"cannot write --output {options.output}: {error.strerror}"
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            message += f". {_how_to_resume(options.output)}"
        raise click.ClickException(message) from None
    if report.failed:
        raise click.ClickException(f"{report.failed} of {len(lines)} lines failed")


def _choose_model(
    connection: Connection, defaults: Defaults, earlier: EarlierOutput | None
) -> ServedModel:
    """One model answers the whole batch, even if the router's default changes meanwhile."""
    name = defaults.options.get("model") or (earlier.model if earlier else None)
    with connection.client() as client:
        model = find_model(client, name)
    if earlier and earlier.model not in (None, model.name):
        click.echo(f"Warning: the earlier answers are by {earlier.model!r}", err=True)
    settings = {name: value for name, value in defaults.options.items() if name in SPECS}
    resolve_decoding(pb.Decoding(**settings), model.info)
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


def _read(source: str, output: str) -> list[Line]:
    try:
        with click.open_file(source, "rb") as file:
            if _is_same_file(os.fstat(file.fileno()), output):
                raise click.UsageError("the output is the input file; give another --output")
            return split_lines(file.read())
    except OSError as error:
        raise click.ClickException(f"cannot read --input {source}: {error.strerror}") from None


def _is_same_file(source: os.stat_result, output: str) -> bool:
    """Sees through links and the shell's redirections. A terminal may be both."""
    try:
        target = os.fstat(sys.stdout.fileno()) if output == "-" else Path(output).stat()
    except OSError:
        return False
    return stat.S_ISREG(source.st_mode) and os.path.samestat(source, target)
