"""What changed between two batch outputs of the same prompts."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import click

from demask_launcher.batch.lines import split_lines
from demask_launcher.batch.records import Record, to_json
from demask_launcher.evaluation.grading import answer_of, share

CONTEXT = 30  # characters shown on either side of a difference
FIELD_TYPES = {
    "line": int,
    "text": str,
    "token_ids": list,
    "correct": bool,
    "error": dict,
    "reasoning": str,
}


class Pair(NamedTuple):
    before: Record
    after: Record


def read_records(name: str, data: bytes) -> list[Record]:
    records = []
    for line in split_lines(data):
        try:
            records.append(_record_of(line.text))
        except (AttributeError, LookupError, RecursionError, TypeError, ValueError):
            message = f"line {line.number} of {name} is no record of `demask eval` or of a batch"
            raise click.ClickException(message) from None
    if not records:
        raise click.ClickException(f"{name} holds no records")
    return records


def _record_of(text: str) -> Record:
    """Raises if it is none. Data frames write null for the keys that only other records have."""
    record = {key: value for key, value in json.loads(text).items() if value is not None}
    has_types = all(
        isinstance(record[key], FIELD_TYPES[key]) for key in FIELD_TYPES if key in record
    )
    if not (has_types and "line" in record):
        raise ValueError("a field is missing or has the wrong type")
    _written_in(record)  # This fails for a record without an answer, or with malformed calls.
    return record


def compare(before: list[Record], after: list[Record]) -> Iterator[str]:
    """The lines of the report."""
    pairs = _pair_up(before, after)
    if not pairs:
        raise click.ClickException("the files have no prompt in common")
    if unpaired := len(before) + len(after) - 2 * len(pairs):
        yield f"{unpaired} record(s) are in one file only, and are left out."
    if edited := sum(map(_has_other_input, pairs)):
        yield f"{edited} pair(s) of records come from input lines that differ."

    changed = [pair for pair in pairs if _written_in(pair.before) != _written_in(pair.after)]
    if not all("correct" in record for pair in pairs for record in pair):
        yield f"Answers that differ: {share(len(changed), len(pairs))}"
        yield from _describe_all(changed)
        return

    for name, side in zip("AB", zip(*pairs, strict=True), strict=True):
        yield f"{name}: {share(sum(record['correct'] for record in side), len(pairs))}"
    for heading, verdicts in (("Right to wrong", (True, False)), ("Wrong to right", (False, True))):
        turned = [pair for pair in pairs if tuple(each["correct"] for each in pair) == verdicts]
        yield f"\n{heading}: {len(turned)}"
        yield from _describe_all(turned)
    same_verdict = sum(pair.before["correct"] == pair.after["correct"] for pair in changed)
    yield f"\nChanged, with the same verdict: {same_verdict}"


def _pair_up(before: list[Record], after: list[Record]) -> list[Pair]:
    """By id if every record has one of its own, so that the inputs may be in another order."""
    key = "id" if _has_own(before, "id") and _has_own(after, "id") else "line"
    if not (_has_own(before, key) and _has_own(after, key)):
        raise click.ClickException("a file has two records of one line; is it two runs joined?")
    later = {_value_of(record, key): record for record in after}
    return [
        Pair(each, later[_value_of(each, key)]) for each in before if _value_of(each, key) in later
    ]


def _has_own(records: list[Record], key: str) -> bool:
    return len({_value_of(record, key) for record in records if key in record}) == len(records)


def _value_of(record: Record, key: str) -> str:
    """An id may be any JSON value, and not all of those can be hashed."""
    return json.dumps(record[key], sort_keys=True)


def _has_other_input(pair: Pair) -> bool:
    """The first release wrote no checksums."""
    has_checksums = all("checksum" in record for record in pair)
    return has_checksums and pair.before["checksum"] != pair.after["checksum"]


def _written_in(record: Record) -> str:
    """All that the model wrote. The ids of calls are left out, since they are random."""
    if "error" in record:
        return f"(failed: {record['error'].get('message')})"
    return "\n".join(filter(None, [record.get("reasoning"), answer_of(record)]))


def _describe_all(pairs: list[Pair]) -> Iterator[str]:
    for before, after in pairs:
        name = f"line {before['line']}" + (
            f", id {to_json(before['id'])}" if "id" in before else ""
        )
        answers = _written_in(before), _written_in(after)
        if answers[0] == answers[1]:
            yield f"  {name}: the same answer, graded otherwise"
            continue
        character = _common_length(*answers)
        place = f"character {character}"
        if "token_ids" in before and "token_ids" in after:
            place = f"token {_common_length(before['token_ids'], after['token_ids'])}, {place}"
        yield f"  {name}: first differs at {place}"
        for side, answer in zip("AB", answers, strict=True):
            yield f"    {side}: {_excerpt(answer, character)}"


def _common_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    differences = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def _excerpt(answer: str, place: int) -> str:
    """It is quoted as JSON, so that no answer can steer the terminal."""
    start, end = max(0, place - CONTEXT), place + CONTEXT
    return ("..." if start else "") + to_json(answer[start:end]) + ("..." if answer[end:] else "")
