"""Reads the prompts and their expected answers. A bad line is found before any is sent."""

from collections.abc import Collection
from typing import NamedTuple

import click

from demask import DemaskError
from demask.errors import invalid
from demask_launcher.batch.lines import Line
from demask_launcher.batch.parsing import Defaults, fields_of, request_of
from demask_launcher.batch.reading import holds_json_lines, read_lines
from demask_launcher.evaluation.grading import Expectation

LABELS = ("id", "expected", "match")
MOST_LISTED_FAULTS = 10


class Cases(NamedTuple):
    lines: list[Line]
    expectations: dict[int, Expectation]  # by the line's number


def read_cases(source: str, match: str, defaults: Defaults, swept: Collection[str]) -> Cases:
    lines = read_lines(source)
    if not (lines and holds_json_lines(source, lines)):
        example = '{"prompt": "Sort 3, 1", "expected": "1, 3"}'
        raise click.ClickException(f"--input {source} must hold JSON Lines such as {example}")
    expectations, faults = {}, []
    for line in lines:
        try:
            expectations[line.number] = _expectation_of(line, match, defaults, swept)
        except DemaskError as error:
            faults.append(f"line {line.number}: {error.message}")
    if faults:
        heading = f"{len(faults)} of {len(lines)} lines of --input {source} cannot be used:"
        raise click.ClickException("\n".join([heading, *faults[:MOST_LISTED_FAULTS]]))
    return Cases(lines, expectations)


def _expectation_of(
    line: Line, match: str, defaults: Defaults, swept: Collection[str]
) -> Expectation:
    fields = fields_of(line, json_lines=True)
    if "expected" not in fields:
        raise invalid("it has no key 'expected'", "expected")
    labels = {key: fields.pop(key) for key in LABELS if key in fields}
    request_of(fields, defaults)
    for name in fields.keys() & swept:
        raise invalid(f"its own {name} would override --sweep", name)
    return Expectation(labels["expected"], labels.get("match") or match)
