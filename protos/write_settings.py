"""Writes the Decoding message, the client's keywords and the docs' table from `Settings`.

`make protos` runs it. In each file it replaces only the lines between the two markers.
"""

import textwrap
from dataclasses import Field, fields
from pathlib import Path
from typing import Any

from demask_common.options import spec_of
from demask_common.settings import INT32_MAX, Settings

ROOT = Path(__file__).parents[1]
BEGIN, END = "BEGIN SETTINGS", "END SETTINGS"
COMMENT_COLUMNS = 95
PROTO_TYPES: dict[Any, str] = {bool: "bool", float: "double", int: "int32", str: "string"}

Setting = Field[Any]


def proto_fields() -> list[str]:
    lines = [""]  # Without this gap, the marker would become a part of the first field's comment.
    for setting in fields(Settings):
        for line in textwrap.wrap(spec_of(setting).help, COMMENT_COLUMNS):
            lines.append(f"  // {line}")
        if bounds := _bounds(setting):
            lines.append(f"  // Range: {bounds}.")
        number = setting.metadata["number"]
        lines.append(f"  optional {_proto_type(setting)} {setting.name} = {number};")
    return [*lines, ""]


def client_keywords() -> list[str]:
    lines = []
    for setting in fields(Settings):
        assert isinstance(setting.type, type)
        lines.append(f"    {setting.name}: {setting.type.__name__} | None")
    return lines


def docs_table() -> list[str]:
    lines = ["", "| Setting | Range | Default | Meaning |", "|---|---|---|---|"]
    for setting in fields(Settings):
        allowed = _choices(setting) or _bounds(setting)
        cells = [f"`{setting.name}`", allowed, _default(setting), spec_of(setting).help]
        lines.append(f"| {' | '.join(cells)} |")
    return [*lines, ""]


def _proto_type(setting: Setting) -> str:
    high = spec_of(setting).high
    if setting.type is int and high is not None and high > INT32_MAX:
        return "int64"
    return PROTO_TYPES[setting.type]


def _choices(setting: Setting) -> str:
    choices = spec_of(setting).choices or ()
    return ", ".join(f"`{choice}`" for choice in choices if choice)


def _bounds(setting: Setting) -> str:
    """The range of a number in words, or nothing if the setting has none."""
    spec = spec_of(setting)
    if spec.low is None:
        return ""
    if spec.low == -(2**63):
        return "any 64-bit integer"
    if spec.high is None or spec.high == INT32_MAX:
        return f"{spec.low:,} or more"
    return f"{spec.low:,} to {spec.high:,}"


def _default(setting: Setting) -> str:
    if setting.metadata["default_in_docs"]:
        return str(setting.metadata["default_in_docs"])
    if setting.type is bool:
        return str(setting.default).lower()
    if setting.type is str:
        return f"`{setting.default}`"
    return f"{setting.default:g}"


def _with_lines_between_markers(path: Path, new_lines: list[str]) -> str:
    lines = path.read_text(encoding="utf-8").split("\n")
    begins = [index for index, line in enumerate(lines) if BEGIN in line]
    ends = [index for index, line in enumerate(lines) if END in line]
    if len(begins) != 1 or len(ends) != 1 or begins[0] >= ends[0]:
        raise SystemExit(f"{path} needs one line with {BEGIN}, and after it one with {END}")
    lines[begins[0] + 1 : ends[0]] = new_lines
    return "\n".join(lines)


def fresh_files() -> dict[Path, str]:
    """The text that each file should have."""
    sections = {
        ROOT / "protos/demask/v1/inference.proto": proto_fields(),
        ROOT / "client/demask/decoding.py": client_keywords(),
        ROOT / "docs/decoding.md": docs_table(),
    }
    return {path: _with_lines_between_markers(path, lines) for path, lines in sections.items()}


if __name__ == "__main__":
    for path, text in fresh_files().items():
        path.write_text(text, encoding="utf-8")
