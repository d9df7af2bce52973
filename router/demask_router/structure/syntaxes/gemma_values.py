"""A schema's grammar in the notation of DiffusionGemma's arguments."""

import json
import re
from collections.abc import Collection
from typing import Any

from jsonschema import Draft202012Validator

from demask.errors import unsupported
from demask_common.grammar.any_order import COMBINERS, COMMA, AnyOrder, types_of
from demask_common.grammar.rules import ANY_TEXT, SPACE, literal, one_of, regex
from demask_common.grammar.schemas import Schema, constants_of
from demask_router.structure.syntaxes.syntax import Writer, spaced

QUOTE = '<|"|>'
# Every marker has a vertical bar, so a bare key holds none. Nor does it have a space at either
# end, or open as a JSON string does. Python and llguidance read this pattern alike.
NOT_IN_KEY = r"\x00-\x1f:,{}|"
BARE_KEY = rf'[^{NOT_IN_KEY} "](?:[^{NOT_IN_KEY}]*[^{NOT_IN_KEY} ])?'
START_ANCHOR = re.compile(r"(?<!\[)\^|\\A")
END_ANCHOR = re.compile(r"\$|\\z")


class ValueRules(AnyOrder):
    """Keys may always come in any order.

    The template sorts a function's parameters, so the model never sees the schema's own order.
    """

    def __init__(self, writer: Writer, definitions: Schema, field: str) -> None:
        super().__init__(writer.rules, definitions, field)
        self._quote = writer.marker(QUOTE)

    def refusal(self, what: str) -> Exception:
        message = f"{self._field} uses {what}, which this model's tool calls cannot be held to"
        return unsupported(message, self._field)

    def key(self, name: str) -> str:
        return literal(name) if re.fullmatch(BARE_KEY, name) else self._constant(name)

    def other_key(self, names: Collection[str]) -> str:
        bare = f"/{BARE_KEY}/"
        return self._rules.terminal(f"{bare} & ~({one_of(names)})" if names else bare)

    def leaf(self, schema: Schema) -> str:
        types = types_of(schema)
        if {"string", "object", "array"}.isdisjoint(types):
            return super().leaf(schema)  # Numbers, booleans and null are written as in JSON.
        if "const" in schema or "enum" in schema:
            return self._constants(schema)
        for keyword in COMBINERS:
            if keyword in schema:
                raise self.refusal(f"this use of {keyword}")
        if "format" in schema:  # llguidance has its formats only for JSON's own strings.
            raise self.refusal(f"format {schema['format']!r}")
        branches = [self._string(schema)]
        if other_types := [name for name in types if name != "string"]:
            branches.append(super().leaf(schema | {"type": other_types}))
        return self._rules.rule(" | ".join(branches))

    def _constants(self, schema: Schema) -> str:
        keyword = "const" if "const" in schema else "enum"
        if others := schema.keys() - {keyword, "type"}:
            raise self.refusal(f"{min(others)} beside {keyword}")
        typed = Draft202012Validator({"type": types_of(schema)})
        values = [value for value in constants_of(schema) if typed.is_valid(value)]
        if not values:
            raise self.refusal(f"{keyword} without a value of its type")
        return self._rules.rule(" | ".join(map(self._constant, values)))

    def _constant(self, value: Any) -> str:
        if isinstance(value, str):
            if QUOTE in value:
                raise self.refusal(f"a string with {QUOTE} in it")
            return self._quoted(literal(value))
        if isinstance(value, list):
            items = [f"{self._constant(item)} {SPACE}" for item in value]
            return self._rules.rule(f'"[" {SPACE} {f" {COMMA} ".join(items)} "]"')
        if isinstance(value, dict):
            # This is the order in which the template shows a constant's keys.
            members = [
                self.key(name) + " " + spaced(literal(":"), self._constant(value[name]))
                for name in sorted(value, key=str.lower)
            ]
            return self._rules.rule(f'"{{" {SPACE} {f" {COMMA} ".join(members)} "}}"')
        return literal(json.dumps(value))

    def _string(self, schema: Schema) -> str:
        # The parser reads text, so a quote that is spelled in pieces would end the string too.
        conditions = [self._rules.text_without([QUOTE])]
        if "minLength" in schema or "maxLength" in schema:
            fewest = int(schema.get("minLength", 0))
            most = int(schema["maxLength"]) if "maxLength" in schema else ""
            conditions.append(f"/(?s:.{{{fewest},{most}}})/")
        if pattern := schema.get("pattern"):
            # A pattern may match anywhere, but no text is let in on a side that it anchors.
            before = "" if START_ANCHOR.search(pattern) else ANY_TEXT
            after = "" if END_ANCHOR.search(pattern) else ANY_TEXT
            conditions.append(f"({before} {regex(pattern)} {after})")
        return self._quoted(" & ".join(conditions))

    def _quoted(self, text: str) -> str:
        if self._quote == literal(QUOTE):
            # As a terminal of its own, the text would take the start of the closing quote.
            return self._rules.terminal(f"{self._quote} ({text}) {self._quote}")
        return self._rules.rule(f"{self._quote} {self._rules.terminal(text)} {self._quote}")
