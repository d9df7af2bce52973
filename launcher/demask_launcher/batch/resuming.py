"""Finishes the output of an earlier run.

The file is only ever appended to or replaced whole, so a kill at any moment loses no answer.
"""

import fcntl
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import click

from demask import DemaskError
from demask_launcher.batch.lines import Line, split_lines
from demask_launcher.batch.parsing import fields_of
from demask_launcher.batch.records import WEIGHTS_KEYS, Record

RECORD_OPENING = '{"line": '
SUMMARY_KEYS = ("line", "model", *WEIGHTS_KEYS)


@contextmanager
def locked(output: str) -> Iterator[None]:
    """Keeps a second run from resuming the output, since each would drop the other's answers.

    The lock is on a file of its own, because the output is replaced while the lock is held.
    """
    path = Path(os.path.realpath(output))
    lock_path = path.with_name(f".{path.name}.lock")
    with lock_path.open("wb") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # A run that ended a moment ago has removed the file, which then guards nothing.
            is_ours = os.fstat(lock.fileno()).st_nlink > 0
        except BlockingIOError:
            is_ours = False
        if not is_ours:
            raise _refusal(output, "another run is writing it")
        try:
            yield
        finally:
            lock_path.unlink(missing_ok=True)


class EarlierOutput:
    """Reading it changes nothing, and refuses a file that is not an output of these lines.

    Only answers are kept. An error may be due to a flag or a server that has changed since.
    """

    def __init__(self, name: str, lines: list[Line], json_lines: bool) -> None:
        self.model: str | None = None  # It answered the lines that name none.
        self._name = name
        self._path = Path(os.path.realpath(name))  # A link must still lead to the file afterwards.
        self._json_lines = json_lines
        self._texts: dict[int, str] = {}  # the answers, by line number
        summaries: dict[int, Record] = {}
        by_number = {line.number: line for line in lines}
        for text, record in self._read():
            number = record["line"]
            if number not in by_number:
                raise self._other_input(f"the input has no request on line {number}")
            if "error" in record:
                continue
            self._match(record, by_number[number])
            if self._texts.setdefault(number, text) != text:
                raise _refusal(name, f"it holds two answers to line {number}")
            summaries[number] = {key: record[key] for key in SUMMARY_KEYS if key in record}
        self.summaries = list(summaries.values())
        self.lines_left = [line for line in lines if line.number not in self._texts]

    @contextmanager
    def extending(self) -> Iterator[IO[bytes]]:
        """Yields the file to append to, and puts its records in order however the run ends."""
        self._path.touch()
        self._replace(self._texts)
        try:
            with self._path.open("ab") as output:
                yield output
        finally:
            self._replace({record["line"]: text for text, record in self._read()})

    def _match(self, record: Record, line: Line) -> None:
        """Raises unless the record answers the line, and notes the model that did."""
        try:
            fields = fields_of(line, self._json_lines)
        except DemaskError:
            fields = {}
        # Records of the first release have no checksum, so only their ids can tell.
        same_text = record.get("checksum", line.checksum) == line.checksum
        same_line = same_text and record.get("id") == fields.get("id")
        if not (same_line and fields):
            raise self._other_input(f"its answer to line {line.number} is to another request")
        if not fields.get("model") and isinstance(record.get("model"), str):
            self.model = record["model"]

    def _read(self) -> Iterator[tuple[str, Record]]:
        if not self._path.exists():
            return
        if not self._path.is_file():
            raise _refusal(self._name, "it is not a regular file")
        try:
            rows = split_lines(self._path.read_bytes())
        except OSError as error:
            raise _refusal(self._name, str(error.strerror)) from None
        for row in rows:
            if record := _parse(row):
                yield row.text, record
            elif row is not rows[-1] or not _is_cut_record(row.text):
                raise _refusal(self._name, f"its line {row.number} is not a batch's record")

    def _replace(self, texts: dict[int, str]) -> None:
        with tempfile.TemporaryDirectory(prefix=".demask-", dir=self._path.parent) as folder:
            draft = Path(folder, self._path.name)
            with draft.open("wb") as file:
                file.writelines(f"{texts[number]}\n".encode() for number in sorted(texts))
                file.flush()
                os.fsync(file.fileno())
            shutil.copymode(self._path, draft)
            draft.replace(self._path)

    def _other_input(self, evidence: str) -> click.ClickException:
        return _refusal(self._name, f"it belongs to another input: {evidence}")


def _refusal(output: str, cause: str) -> click.ClickException:
    return click.ClickException(f"cannot resume --output {output}: {cause}")


def _parse(row: Line) -> Record | None:
    try:
        record: Any = json.loads(row.text) if row.is_text else None
    except (ValueError, RecursionError):
        return None
    match record:
        case {"line": int(), "error": {"code": str(), "message": str()}}:
            return dict(record)
        case {"line": int(), "finish_reason": str()} if "error" not in record:
            return dict(record)
    return None


def _is_cut_record(text: str) -> bool:
    """A machine that loses power may leave zero bytes in place of the last write."""
    opening = text.rstrip("\0")[: len(RECORD_OPENING)]
    if not RECORD_OPENING.startswith(opening):
        return False
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return True
    return False
