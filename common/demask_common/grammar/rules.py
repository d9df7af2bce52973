"""Writes a Lark grammar, one definition at a time."""

import json
from collections.abc import Iterable
from typing import Any

from llguidance import regex_to_lark

from demask_common.grammar.schemas import DEFINITIONS, Schema

# The bound keeps a model from filling its answer with white space, and leaves room to indent.
MAX_SPACE = 64
SPACE_PATTERN = rf"[ \t\r\n]{{1,{MAX_SPACE}}}"
# llguidance's lexer is greedy, so two of these must never adjoin.
SPACE = "SPACE?"
ANY_TEXT = "/(?s:.*)/"


class Rules:
    """Each method returns the name of what it defined. Equal definitions share a name."""

    def __init__(self) -> None:
        self._lines = [f"SPACE: /{SPACE_PATTERN}/"]
        self._names: dict[tuple[str, str], str] = {}
        self._count = 0

    def new_name(self, prefix: str = "rule") -> str:
        self._count += 1
        return f"{prefix}_{self._count}"

    def define(self, name: str, body: str) -> str:
        self._lines.append(f"{name}: {body}")
        return name

    def rule(self, body: str) -> str:
        return self._shared("rule", body)

    def terminal(self, body: str) -> str:
        return self._shared("TEXT", body)

    def text_through(self, end: str, text: str = ANY_TEXT) -> str:
        """Text up to and including the first `end`."""
        return self._shared("lazy", self.terminal(f"({text}) {literal(end)}"), "[lazy]")

    def text_without(self, spellings: Iterable[str]) -> str:
        return self.terminal(f"{ANY_TEXT} & ~({ANY_TEXT} ({one_of(spellings)}) {ANY_TEXT})")

    def json(self, schema: Schema, definitions: Schema, **options: Any) -> str:
        """A value that fits an enforceable schema, with no white space around it."""
        whole = {
            **schema,
            "$defs": _definitions_used(schema, definitions),
            "x-guidance": options or {"whitespace_pattern": SPACE_PATTERN},
        }
        return self.rule(f"%json {json.dumps(whole, ensure_ascii=False)}")

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines, ""])

    def _shared(self, prefix: str, body: str, attributes: str = "") -> str:
        if (prefix, body) not in self._names:
            self._names[prefix, body] = self.new_name(prefix)
            self.define(self._names[prefix, body] + attributes, body)
        return self._names[prefix, body]


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def one_of(texts: Iterable[str]) -> str:
    return " | ".join(map(literal, texts))


def regex(pattern: str) -> str:
    r"""As in JSON Schema, \d and \w mean ASCII characters."""
    return f"/{regex_to_lark(pattern, 'dw')}/"


def _definitions_used(schema: Schema, definitions: Schema) -> Schema:
    used: Schema = {}
    unread: list[Any] = [schema]
    while unread:
        value = unread.pop()
        if isinstance(value, list):
            unread += value
        elif isinstance(value, dict):
            unread += value.values()
            name = str(value.get("$ref")).removeprefix(DEFINITIONS)
            if name in definitions and name not in used:
                used[name] = definitions[name]
                unread.append(used[name])
    return used
