"""Reads the prompts and their expected answers. A bad line is found before any is sent."""

from collections.abc import Collection
from typing import Any, NamedTuple

import click

from demask import DemaskError
from demask.errors import invalid
from demask.requests import deadline_in, generate_request
from demask_launcher.batch.lines import Line
from demask_launcher.batch.parsing import Defaults, fields_of, request_of
from demask_launcher.batch.reading import holds_json_lines, read_lines
from demask_launcher.evaluation.grading import Expectation

LABELS = ("id", "expected", "match")
MOST_LISTED_FAULTS = 10


class Case(NamedTuple):
    line: Line
    expectation: Expectation
    own_options: dict[str, Any]  # They override the flags.


def read_cases(source: str, match: str, defaults: Defaults, swept: Collection[str]) -> list[Case]:
    lines = read_lines(source)
    if not (lines and holds_json_lines(source, lines)):
        example = '{"prompt": "Sort 3, 1", "expected": "1, 3"}'
        raise click.ClickException(f"--input {source} must hold JSON Lines such as {example}")
    cases, faults = [], []
    for line in lines:
        try:
            cases.append(_case_of(line, match, defaults, swept))
        except DemaskError as error:
            faults.append(f"line {line.number}: {error.message}")
    if faults:
        heading = f"{len(faults)} of {len(lines)} lines of --input {source} cannot be used:"
        raise click.ClickException("\n".join([heading, *faults[:MOST_LISTED_FAULTS]]))
    return cases


def _case_of(line: Line, match: str, defaults: Defaults, swept: Collection[str]) -> Case:
    fields = fields_of(line, json_lines=True, text_hint="")
    if "expected" not in fields:
        raise invalid("it has no key 'expected'", "expected")
    labels = {key: fields.pop(key) for key in LABELS if key in fields}
    if overriding := fields.keys() & swept:
        raise invalid(f"its own {min(overriding)} would override --sweep", min(overriding))
    prompt, options = request_of(fields, defaults)
    own_options = {name: value for name, value in options.items() if name in fields}
    _check_types(prompt, options)
    return Case(line, Expectation(labels["expected"], labels.get("match") or match), own_options)


def _check_types(prompt: Any, options: Any) -> None:
    """The client finds values of the wrong kind while it builds a request."""
    deadline_in(options.pop("timeout"))
    generate_request(prompt, options)
