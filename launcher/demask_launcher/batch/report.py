"""Writes records to the output, and errors and progress to standard error."""

import sys
from typing import IO, Self

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TimeElapsedColumn,
    TimeRemainingColumn,
)

from demask.errors import invalid
from demask_launcher.batch.records import WEIGHTS_KEYS, Record, error_fields, to_json
from demask_launcher.display import CONTROL_CHARACTERS


class Report:
    def __init__(self, output: IO[bytes], total: int) -> None:
        self.written = self.failed = 0
        self._output = output
        self._weights: dict[str, set[str]] = {}  # those that have answered, by model
        # Records that scroll past are progress enough, and a bar would be drawn over them.
        self._shows_bar = sys.stderr.isatty() and not output.isatty()
        columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TimeRemainingColumn()
        self._bar = Progress(
            *columns, console=Console(stderr=True, soft_wrap=True), redirect_stdout=False
        )
        self._task = self._bar.add_task("", total=total)

    def write(self, record: Record) -> None:
        try:
            text = to_json(record)
        except RecursionError:  # Python can read JSON that is a little too deep for it to write
            record = {"line": record["line"], "checksum": record["checksum"]} | error_fields(
                invalid("id is nested too deeply", "id")
            )
            text = to_json(record)
        self._output.write(f"{text}\n".encode())
        self._output.flush()
        self.count(record)

    def count(self, record: Record) -> None:
        """Takes note of a record that the output holds."""
        self.written += 1
        self._bar.advance(self._task)
        if error := record.get("error"):
            self.failed += 1
            message = CONTROL_CHARACTERS.sub("", error["message"]).replace("\n", " ")
            print(f"line {record['line']}: {error['code']}: {message}", file=sys.stderr)
        elif "dtype" in record:
            self._warn_of_new_weights(record)

    def _warn_of_new_weights(self, record: Record) -> None:
        """A rollout may put other weights under a model's name."""
        weights = " ".join(str(record[key]) for key in WEIGHTS_KEYS if key in record)
        seen = self._weights.setdefault(str(record.get("model")), set())
        if seen and weights not in seen:
            warning = f"line {record['line']} was answered by other weights: {weights!r}"
            print(f"Warning: {warning}", file=sys.stderr)
        seen.add(weights)

    def __enter__(self) -> Self:
        if self._shows_bar:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._shows_bar:
            self._bar.stop()
