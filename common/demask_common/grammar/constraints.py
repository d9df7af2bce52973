"""What an answer's content must be."""

import re
from dataclasses import dataclass

from demask.errors import invalid, unsupported
from demask_common.grammar.any_order import AnyOrder
from demask_common.grammar.rules import SPACE, Rules, one_of, regex
from demask_common.grammar.schemas import Schema, enforceable
from demask_common.json_input import load_json

# These attributes of a rule need more of a server than to mask tokens.
UNSUPPORTED_ATTRIBUTE = re.compile(
    r"^[ \t]*[\w?!-]+[ \t]*\[[^\]\n]*?\b(temperature|max_tokens|stop)[ \t]*=", re.MULTILINE
)


@dataclass(frozen=True)
class Constraint:
    field: str  # json_schema, regex, choice or grammar
    texts: tuple[str, ...]  # Only a choice has several.

    def rule(self, rules: Rules, any_key_order: bool) -> str:
        text = self.texts[0]
        match self.field:
            case "json_schema":
                schema = enforceable(load_json(text, self.field), self.field)
                return f"{SPACE} {json_rule(rules, schema, self.field, any_key_order)} {SPACE}"
            case "regex":
                if (len(text) - len(text.rstrip("\\"))) % 2:
                    raise invalid("regex ends in the middle of an escape", self.field)
                return rules.terminal(regex(text or "()"))
            case "choice":
                return rules.terminal(one_of(self.texts))
        if found := UNSUPPORTED_ATTRIBUTE.search(text):
            message = f"grammar uses the attribute {found[1]}, which is not supported"
            raise unsupported(message, self.field)
        return rules.rule(f"%lark {{\n{text}\n}}")


def json_rule(rules: Rules, schema: Schema, field: str, any_key_order: bool) -> str:
    """The rule for a value that fits an enforceable schema."""
    root = dict(schema)
    definitions = root.pop("$defs", {})
    if any_key_order:
        return AnyOrder(rules, definitions, field).value(root)
    return rules.json(root, definitions)
