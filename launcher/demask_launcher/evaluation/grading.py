"""Whether an answer is the expected one, and how sure a share of right answers is."""

import json
import math
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from demask.errors import invalid
from demask_launcher.batch.records import Record

# A dash is a sign only where it follows no word or number, so "17-5" ends in 5.
SIGN = r"(?<![\w)])[-\u2212]"
WHOLE_PART = r"\d{1,3}(?:,\d{3})+(?!\d)|\d+"
NUMBER = re.compile(rf"(?:{SIGN})?(?:(?:{WHOLE_PART})(?:\.\d+)?|(?<![\w.])\.\d+)")
FRACTION_OR_EXPONENT = re.compile(r"\d\s*/\s*\d+\D*$|\d[eE][-+]?\d+\D*$")
Z_95 = 1.959964  # standard deviations that hold 95% of a normal distribution


def answer_of(record: Record) -> str:
    """Its text, and then a line for each call of a tool, such as add({"a": 1, "b": 2})."""
    lines = [record["text"]] if record["text"] else []
    for call in record.get("tool_calls", []):
        function = call["function"]
        arguments = json.dumps(json.loads(function["arguments"]), ensure_ascii=False)
        lines.append(f"{function['name']}({arguments})")
    return "\n".join(lines)


def last_number(text: str) -> Decimal | None:
    numbers = NUMBER.findall(text)
    return Decimal(numbers[-1].replace(",", "").replace("\u2212", "-")) if numbers else None


MATCHES: dict[str, Callable[[str, str], bool]] = {
    "exact": lambda answer, expected: answer.strip() == expected.strip(),
    "contains": lambda answer, expected: expected in answer,
    "number": lambda answer, expected: last_number(answer) == last_number(expected),
    "regex": lambda answer, expected: re.search(expected, answer) is not None,
}


class Expectation:
    """What a line's `expected` and `match` say. It refuses those that could not tell right."""

    def __init__(self, expected: Any, match: Any) -> None:
        if not (isinstance(match, str) and match in MATCHES):
            raise invalid(f"match must be one of {', '.join(MATCHES)}, not {match!r:.40}", "match")
        choices = expected if isinstance(expected, list) else [expected]
        if not choices or any(type(choice) not in (str, int, float) for choice in choices):
            kinds = "a string, a number or a list of them"
            raise invalid(f"expected must be {kinds}, not {expected!r:.40}", "expected")
        self._matches = MATCHES[match]
        self._choices = [_as_text(choice) for choice in choices]
        for choice in self._choices:
            _check_choice(choice, match)

    def is_met_by(self, answer: str) -> bool:
        return any(self._matches(answer, choice) for choice in self._choices)


def _as_text(choice: str | float) -> str:
    """Data frames write 25 as 25.0, and Python writes small numbers with an exponent."""
    return choice if isinstance(choice, str) else f"{Decimal(str(choice)):f}".removesuffix(".0")


def _check_choice(choice: str, match: str) -> None:
    if match == "number" and last_number(choice) is None:
        raise invalid(f"expected holds no number: {choice!r:.40}", "expected")
    if match == "number" and FRACTION_OR_EXPONENT.search(choice):
        raise invalid(f"expected must be written as a decimal, not {choice!r:.40}", "expected")
    if match in ("contains", "regex") and not choice:
        raise invalid(f"expected is empty, which every answer meets under {match}", "expected")
    if match == "regex":
        try:
            re.compile(choice)
        except (re.error, RecursionError, OverflowError) as error:
            raise invalid(f"expected is no regular expression: {error}", "expected") from None


def wilson_interval(right: int, total: int) -> tuple[float, float]:
    """The range that holds the true accuracy with 95% confidence, also near 0 and 1."""
    center = right + Z_95**2 / 2
    spread = Z_95 * math.sqrt(right * (total - right) / total + Z_95**2 / 4)
    widened_total = total + Z_95**2
    return max(0, (center - spread) / widened_total), min(1, (center + spread) / widened_total)


def share(right: int, total: int) -> str:
    return f"{right}/{total} ({right / total:.1%})"
