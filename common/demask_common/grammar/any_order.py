"""A schema's grammar with the keys of its objects in any order.

llguidance fixes the order of keys. So objects, and all that can hold them, are written out here,
and only the values at the leaves are left to it.
"""

import json
from collections.abc import Collection
from typing import Any

from demask.errors import unsupported
from demask_common.grammar.rules import SPACE, SPACE_PATTERN, Rules, literal
from demask_common.grammar.schemas import DEFINITIONS, Schema

MAX_KEYS = 64  # A rule's parameter has a bit for each key that has been written.
TYPES = ("object", "array", "string", "number", "boolean", "null")
COMBINERS = ("$ref", "anyOf", "oneOf", "allOf")
# A key has one spelling here, so that no other spelling of it can pass as an additional key.
KEY = r'/"([^"\\\x00-\x1f\x7f]|\\["\\bfnrt])*"/'
COMMA = f'"," {SPACE}'


class AnyOrder:
    """It writes JSON. Another notation overrides `key`, `other_key`, `leaf` and `refusal`."""

    def __init__(self, rules: Rules, definitions: Schema, field: str) -> None:
        self._rules = rules
        self._definitions = definitions
        self._field = field
        self._names: dict[str, str] = {}  # of the rules for references
        self._anything = ""

    def value(self, schema: Any) -> str:
        """The rule for a value that fits an enforceable schema."""
        if schema is False:
            raise self.refusal("a schema of false that cannot be left out")
        if schema is True or not schema:
            return self._any_value()
        if schema.keys() == {"$ref"}:
            return self._reference(schema["$ref"].removeprefix(DEFINITIONS))
        if schema.keys() == {"anyOf"}:
            branches = [self.value(branch) for branch in schema["anyOf"] if branch is not False]
            if not branches:  # An empty rule would let the value be left out.
                raise self.refusal("an anyOf whose branches are all false")
            return self._rules.rule(" | ".join(branches))
        if "const" in schema or "enum" in schema or not self._may_nest(schema):
            return self.leaf(schema)
        for keyword in COMBINERS:
            if keyword in schema:
                raise self.refusal(f"this use of {keyword}")
        branches = []
        for name in types_of(schema):
            if name == "object":
                branches.append(self._object(schema))
            elif name == "array":
                branches.append(self._array(schema))
            else:
                branches.append(self.leaf(schema | {"type": name}))
        return self._rules.rule(" | ".join(branches))

    def refusal(self, what: str) -> Exception:
        message = f"any_key_order is not supported with {what} in {self._field}"
        return unsupported(message, "any_key_order")

    def _may_nest(self, schema: Any) -> bool:
        if not isinstance(schema, dict):
            return bool(schema)
        for keyword in ("anyOf", "oneOf"):
            if keyword in schema and not any(map(self._may_nest, schema[keyword])):
                return False
        if not all(map(self._may_nest, schema.get("allOf", []))):
            return False
        return bool({"object", "array"} & {*types_of(schema)})

    def leaf(self, schema: Schema) -> str:
        """With flexible white space it would get a lexer of its own, which shuts out its rivals."""
        space = f"({SPACE_PATTERN})?"
        return self._rules.json(
            schema,
            self._definitions,
            whitespace_flexible=False,
            item_separator=f"{space},{space}",
            key_separator=f"{space}:{space}",
        )

    def key(self, name: str) -> str:
        return literal(json.dumps(name, ensure_ascii=False))

    def other_key(self, names: Collection[str]) -> str:
        """The terminal for any key but these."""
        named = " | ".join(map(self.key, names))
        return self._rules.terminal(f"{KEY} & ~({named})" if names else KEY)

    def _any_value(self) -> str:
        if not self._anything:
            self._anything = self._rules.new_name()
            self._rules.define(self._anything, self.value({"type": list(TYPES)}))
        return self._anything

    def _reference(self, name: str) -> str:
        if name not in self._names:
            self._names[name] = self._rules.new_name()
            self._rules.define(self._names[name], self.value(self._definitions[name]))
        return self._names[name]

    def _member(self, key: str, schema: Any) -> str:
        return self._rules.rule(f'{key} {SPACE} ":" {SPACE} {self.value(schema)} {SPACE}')

    def _object(self, schema: Schema) -> str:
        for keyword in ("patternProperties", "minProperties", "maxProperties"):
            if keyword in schema:
                raise self.refusal(keyword)
        additional = schema.get("additionalProperties", True)
        required = schema.get("required", [])
        # The required keys come first, so that their bits form one range.
        properties = dict.fromkeys(required, additional) | schema.get("properties", {})
        if len(properties) > MAX_KEYS:
            raise self.refusal(f"more than {MAX_KEYS} properties in an object")

        members = {}  # by bit
        for bit, (name, inner) in enumerate(properties.items()):
            if inner is not False or name in required:
                members[bit] = self._member(self.key(name), inner)
        # Any number of additional members may lead, and may follow each named one.
        leading = trailing = ""
        bodies = [] if required else ['""']
        if additional is not False:
            other = self._member(self.other_key(properties), additional)
            leading = self._rules.rule(f"({other} {COMMA})*")
            trailing = self._rules.rule(f"({COMMA} {other})*")
            if not required:
                bodies.append(f"{leading} {other}")
        if members:
            rest = self._rest_of_object(members, len(required), trailing)
            for bit, member in members.items():
                bodies.append(f"{leading} {member} {trailing} {rest}::{1 << bit:#x}")
        body = self._rules.rule(" | ".join(bodies))
        return self._rules.rule(f'"{{" {SPACE} {body} "}}"')

    def _rest_of_object(self, members: dict[int, str], required: int, trailing: str) -> str:
        rest = self._rules.new_name()
        comma = self._rules.rule(COMMA)
        branches = [f'"" %if is_ones([0:{required}])' if required else '""']
        for bit, member in members.items():
            following = f"{rest}::set_bit({bit}) %if bit_clear({bit})"
            branches.append(f"{comma} {member} {trailing} {following}")
        self._rules.define(f"{rest}::_", "\n  | ".join(branches))
        return rest

    def _array(self, schema: Schema) -> str:
        fewest = schema.get("minItems", 0)
        most = schema.get("maxItems")
        further = schema.get("items", True)
        # The first item stands apart in any case, because no comma precedes it.
        prefix = schema.get("prefixItems") or [further]
        if further is False or False in prefix:
            possible = [*prefix, False].index(False)
            most = possible if most is None else min(most, possible)
        if most is not None and fewest > most:
            raise self.refusal("an array that nothing fits")
        prefix = prefix[:most]

        items = ""
        if most is None or most > len(prefix):
            item = self._rules.rule(f"{COMMA} {self.value(further)} {SPACE}")
            upper = "" if most is None else most - len(prefix)
            items = f"{item}{{{max(0, fewest - len(prefix))},{upper}}}"
        for index in reversed(range(len(prefix))):
            comma = COMMA if index else ""
            items = self._rules.rule(f"{comma} {self.value(prefix[index])} {SPACE} {items}")
            if index >= fewest:
                items += "?"
        return self._rules.rule(f'"[" {SPACE} {items} "]"')


def types_of(schema: Schema) -> list[str]:
    types = schema.get("type", TYPES)
    return [types] if isinstance(types, str) else list(types)
