"""Opens the file that --input names."""

import os
import stat
import sys
from pathlib import Path

import click

from demask_launcher.batch.lines import Line, is_json_lines, other_format, split_lines


def holds_json_lines(source: str, lines: list[Line]) -> bool:
    """If not, each line is a prompt. A file that is neither is refused."""
    if problem := other_format(source, lines):
        raise click.ClickException(f"cannot read --input {source}: {problem}")
    return is_json_lines(source, lines)


def read_lines(source: str, output: str = "-") -> list[Line]:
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
