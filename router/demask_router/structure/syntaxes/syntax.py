"""What the parser and the grammar need to know about one way of writing tool calls."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

from demask_common.grammar.rules import SPACE, Rules
from demask_common.grammar.schemas import Schema

JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*+"', re.DOTALL)


class FunctionCall(NamedTuple):
    name: str
    arguments: str  # a JSON object


class Function(NamedTuple):
    """A function as a grammar offers it."""

    name: str
    parameters: Schema  # enforceable
    field: str  # where the request has them


@dataclass(frozen=True)
class Writer:
    rules: Rules
    marker: Callable[[str], str]  # gives the expression for a marker, be it a token or text
    any_key_order: bool
    parallel: bool


class Syntax(ABC):
    """Calls lie between an opening and a closing marker. What lies between them is the body."""

    signs: tuple[str, ...]  # A template that has all of these uses this syntax.
    opening: str
    closing: str
    inner_markers: tuple[str, ...] = ()

    @property
    def markers(self) -> tuple[str, ...]:
        return (self.opening, self.closing, *self.inner_markers)

    def is_inside_value(self, body: str) -> bool:
        """Whether a closing marker after this much of a body is only a part of an argument."""
        return '"' in JSON_STRING.sub("", body)

    @abstractmethod
    def parse(self, body: str, parameters: Mapping[str, Any]) -> list[FunctionCall]:
        """Raises ValueError if the body is malformed. `parameters` has each function's schema."""

    @abstractmethod
    def body_rule(self, writer: Writer, functions: Sequence[Function]) -> str:
        """The expression for a body that calls any of these functions."""

    def history_id(self, name: str, number: int) -> str | None:
        """What the model calls the nth call of a conversation, if it names its calls."""
        return None


def spaced(*parts: str) -> str:
    """The parts in order, with optional white space between and around them."""
    return " ".join([SPACE, *(f"{part} {SPACE}" for part in parts)])


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


DECODER = json.JSONDecoder(parse_constant=_refuse_constant)


def object_text(text: str) -> str:
    """Returns a JSON object as the model wrote it, so that no number is rounded."""
    if not isinstance(DECODER.decode(text), dict):
        raise ValueError("the arguments are not an object")
    return text.strip()
