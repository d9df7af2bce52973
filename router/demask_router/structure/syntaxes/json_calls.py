"""<tool_call>{"name": "f", "arguments": {...}}</tool_call>, as LLaDA2.0, SDAR and Dream write."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from demask_common.grammar.constraints import json_rule
from demask_common.grammar.rules import literal
from demask_router.structure.syntaxes.syntax import (
    DECODER,
    Function,
    FunctionCall,
    Syntax,
    Writer,
    object_text,
    spaced,
)

PUNCTUATION = re.compile(r"\s*[{:,]\s*")


class JsonCalls(Syntax):
    signs = ("<tool_call>", "arguments")
    opening = "<tool_call>"
    closing = "</tool_call>"

    def parse(self, body: str, parameters: Mapping[str, Any]) -> list[FunctionCall]:
        members = _member_texts(object_text(body))
        name = DECODER.decode(members.pop("name", "null"))
        arguments = members.pop("arguments", "{}")
        if members or not isinstance(name, str):
            raise ValueError("a call has a name and arguments, and nothing else")
        if arguments.startswith('"'):  # Some models write the object inside a string.
            arguments = DECODER.decode(arguments)
            arguments.encode()  # This raises if an escape in it was a lone surrogate.
        return [FunctionCall(name, object_text(arguments))]

    def body_rule(self, writer: Writer, functions: Sequence[Function]) -> str:
        calls = []
        for name, parameters, field in functions:
            arguments = json_rule(writer.rules, parameters, field, writer.any_key_order)
            words = ["{", '"name"', ":", f'"{name}"', ",", '"arguments"', ":"]
            calls.append(spaced(*map(literal, words), arguments, literal("}")))
        return writer.rules.rule(" | ".join(calls))


def _member_texts(text: str) -> dict[str, str]:
    """The text of each value in a valid JSON object, by its key."""
    members: dict[str, str] = {}
    position = 0
    while (before := PUNCTUATION.match(text, position)) and text[before.end()] == '"':
        key, position = DECODER.raw_decode(text, before.end())
        colon = PUNCTUATION.match(text, position)
        assert colon
        _, position = DECODER.raw_decode(text, colon.end())
        members[key] = text[colon.end() : position]
    return members
