"""From a file's bytes to its numbered lines, and the format that they share."""

import json
import re
from pathlib import PurePath
from typing import NamedTuple

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
JSON_OPENING = re.compile(r"""[\s\[]*\{\s*(["']|$)""")
UNDECODABLE = "\udcff"  # a lone surrogate, which no text holds
NOT_TEXT = re.compile(r"[\x00\ud800-\udfff]")


class Line(NamedTuple):
    number: int  # from 1, counting blank lines, as an editor does
    text: str

    @property
    def is_text(self) -> bool:
        return not NOT_TEXT.search(self.text)


def split_lines(data: bytes) -> list[Line]:
    """Returns the lines that are not blank.

    Unlike `str.splitlines`, it does not split at U+2028.
    """
    pieces = re.split(r"\r*\n|\r", _decode(data))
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


def _decode(data: bytes) -> str:
    """Bad bytes become lone surrogates, so that they spoil only their own line."""
    # The byte-order mark tells the encoding, or else the places of the zero bytes do.
    encoding = json.detect_encoding(data)
    if encoding.startswith("utf-8"):
        return data.decode(encoding, "surrogateescape")
    if len(data) % 2:  # The file ends in half a character.
        return data[:-1].decode(encoding, "surrogatepass") + UNDECODABLE
    return data.decode(encoding, "surrogatepass")
