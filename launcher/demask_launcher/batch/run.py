"""One batch, from opening its files to its exit status."""

import asyncio
import errno
import os
import signal
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import click

from demask import DemaskError, Reason
from demask.v1 import inference_pb2 as pb
from demask.v1.shard_pb2 import ShardGenerateRequest
from demask_common.checks import (
    SPECS,
    check_fit,
    context_overflow,
    resolve_decoding,
    room_for_answer,
)
from demask_launcher.batch.answering import Answerer
from demask_launcher.batch.lines import Line, is_json_lines, other_format, split_lines
from demask_launcher.batch.options import BatchOptions
from demask_launcher.batch.parsing import Defaults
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
    lines = _read(source, options.output)
    if not lines:
        click.echo(f"Warning: --input {source} holds no requests", err=True)
    if options.input_format == "auto":
        if problem := other_format(source, lines):
            raise click.ClickException(f"cannot read --input {source}: {problem}")
        json_lines = is_json_lines(source, lines)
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
        _check_flags(defaults, model.info)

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


def _check_flags(defaults: Defaults, model: pb.ModelInfo) -> None:
    """Raises if the flags would spoil even the shortest request."""
    flags = defaults.options
    settings = {name: value for name, value in flags.items() if name in SPECS}
    shortest = ShardGenerateRequest(
        prompt_ids=[0],
        max_tokens=1,
        decoding=resolve_decoding(pb.Decoding(**settings), model),
        logprobs=flags.get("logprobs") or False,
        priority=flags.get("priority") or 0,
        cache_salt=flags.get("cache_salt") or "",
    )
    check_fit(shortest, model)
    max_tokens = flags.get("max_tokens") or 1
    if max_tokens > room_for_answer(1, shortest.decoding, model):
        cause = f"--max-tokens {max_tokens} leaves no room for a prompt"
        raise context_overflow(model, cause, "max_tokens")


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
