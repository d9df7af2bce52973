"""One batch, from opening its files to its exit status."""

import asyncio
import errno
import os
import stat
import sys
from pathlib import Path

import click

from demask import DemaskError
from demask.v1 import inference_pb2 as pb
from demask_common.checks import SPECS, resolve_decoding
from demask_launcher.batch.answering import PROBE_SECONDS, Answerer
from demask_launcher.batch.lines import Line, is_json_lines, other_format, split_lines
from demask_launcher.batch.options import BatchOptions
from demask_launcher.batch.parsing import Defaults
from demask_launcher.batch.report import Report
from demask_launcher.connection import Connection

INTERRUPTED = 130  # the shells' status for Ctrl-C


def run_batch(
    source: str, options: BatchOptions, defaults: Defaults, connection: Connection
) -> None:
    lines = _read(source, options.output)
    if not lines:
        click.echo(f"Warning: --input {source} holds no requests", err=True)
    if options.input_format == "auto":
        if problem := other_format(source, lines):
            raise click.ClickException(f"cannot read --input {source}: {problem}")
        json_lines = is_json_lines(source, lines)
    else:
        json_lines = options.input_format == "jsonl"
    # The server is asked first, so that a wrong address, key or flag does not empty an earlier
    # output.
    with connection.client() as client:
        settings = {name: value for name, value in defaults.options.items() if name in SPECS}
        resolve_decoding(pb.Decoding(**settings), client.model_info(timeout=PROBE_SECONDS))

    async def answer(report: Report) -> None:
        async with connection.async_client() as client:
            answerer = Answerer(client, defaults, json_lines, options.concurrency)
            await answerer.answer_all(lines, report.write)

    try:
        with click.open_file(options.output, "wb") as output:
            report = Report(output, len(lines))
            try:
                with report:
                    asyncio.run(answer(report))
            except KeyboardInterrupt:
                click.echo(
                    f"Interrupted with {report.written} of {len(lines)} lines written", err=True
                )
                sys.exit(INTERRUPTED)
            except DemaskError as error:
                message = f"stopped with {report.written} of {len(lines)} lines written: {error}"
                raise click.ClickException(message) from None
    except OSError as error:
        if error.errno == errno.EPIPE:
            raise  # as under `| head`; click exits quietly
        raise click.ClickException(
            f"cannot write --output {options.output}: {error.strerror}"
        ) from None
    if report.failed:
        raise click.ClickException(f"{report.failed} of {len(lines)} lines failed")


def _read(source: str, output: str) -> list[Line]:
    try:
        with click.open_file(source, "rb") as file:
            if _is_same_file(os.fstat(file.fileno()), output):
                raise click.UsageError("the output is the input file; give another --output")
            return split_lines(file.read())
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", "it is neither UTF-8 nor UTF-16")
        raise click.ClickException(f"cannot read --input {source}: {reason}") from None


def _is_same_file(source: os.stat_result, output: str) -> bool:
    """Sees through links and the shell's redirections. A terminal may be both."""
    try:
        target = os.fstat(sys.stdout.fileno()) if output == "-" else Path(output).stat()
    except OSError:
        return False
    return stat.S_ISREG(source.st_mode) and os.path.samestat(source, target)
