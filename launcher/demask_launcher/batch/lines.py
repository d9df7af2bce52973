"""From a file's bytes to its numbered lines, and the format that they share."""

import codecs
import re
import zlib
from pathlib import PurePath
from typing import Any, NamedTuple, cast

from demask_common.text import decode_text

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
JSON_OPENING = re.compile(r"""[\s\[]*\{\s*(["']|$)""")
UNDECODABLE = "\udcff"  # a lone surrogate, which no text holds
NOT_TEXT = re.compile(r"[\x00\ud800-\udfff]")

# Bad bytes must spoil only their own line. Python's "replace" would pass them off as U+FFFD, which
# real text may hold, and "surrogateescape" works only for UTF-8.
MARK_BAD_BYTES = "demask.mark"
codecs.register_error(MARK_BAD_BYTES, lambda error: (UNDECODABLE, cast(Any, error).end))


class Line(NamedTuple):
    number: int  # from 1, counting blank lines, as an editor does
    text: str

    @property
    def is_text(self) -> bool:
        return not NOT_TEXT.search(self.text)

    @property
    def checksum(self) -> str:
        """It ties a record to its line, so that --resume can tell another input's output."""
        return f"{zlib.crc32(self.text.encode(errors='surrogatepass')):08x}"


def split_lines(data: bytes) -> list[Line]:
    """Returns the lines that are not blank.

    Unlike `str.splitlines`, it does not split at U+2028.
    """
    pieces = re.split(r"\r*\n|\r", decode_text(data, MARK_BAD_BYTES))
    # Files joined with `cat` have byte-order marks in the middle.
    lines = (Line(number, piece.lstrip("\ufeff")) for number, piece in enumerate(pieces, 1))
    return [line for line in lines if line.text.strip()]


def is_json_lines(name: str, lines: list[Line]) -> bool:
    """Leans to JSON.

    Text taken for JSON fails aloud, while JSON taken for text would get answers.
    """
    return (
        PurePath(name).suffix.lower() in JSON_SUFFIXES
        or any(line.text.lstrip().startswith("{") for line in lines[:1])
        or any(JSON_OPENING.match(line.text) for line in lines)
    )


def other_format(name: str, lines: list[Line]) -> str | None:
    """What to say of a file that is plainly neither format.

    The lines of such a file would get senseless answers.
    """
    if PurePath(name).suffix.lower() in (".csv", ".tsv"):
        return (
            "it is a table; convert it to JSON Lines, "
            "or pass --input-format text to send each whole row"
        )
    if lines and lines[0].text.strip() in ("[", "[{") and lines[-1].text.strip() in ("]", "}]"):
        return "it is one JSON array; convert it to JSON Lines, as with jq -c '.[]'"
    return None
