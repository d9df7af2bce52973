"""<|tool_call>call:f{city:<|"|>Oslo<|"|>,days:2}<tool_call|>, as DiffusionGemma writes.

The arguments are JSON, except that keys are bare and strings lie unescaped between two markers.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from demask_common.grammar.rules import literal
from demask_router.structure.syntaxes.gemma_values import BARE_KEY, QUOTE, ValueRules
from demask_router.structure.syntaxes.syntax import (
    Function,
    FunctionCall,
    Syntax,
    Writer,
    object_text,
)

HEAD = re.compile(r"\s*call:([\w.-]+)")
WHITE_SPACE = re.compile(r"[ \t\r\n]*")
STRING = re.compile(f"{re.escape(QUOTE)}(.*?){re.escape(QUOTE)}", re.DOTALL)
KEY = re.compile(BARE_KEY)
SCALAR = re.compile(r"true|false|null|-?[0-9][0-9.eE+-]*")


class GemmaCalls(Syntax):
    signs = ("<|tool_call>call:", QUOTE)
    opening = "<|tool_call>"
    closing = "<tool_call|>"
    inner_markers = (QUOTE,)

    def is_inside_value(self, body: str) -> bool:
        return body.count(QUOTE) % 2 == 1

    def parse(self, body: str, parameters: Mapping[str, Any]) -> list[FunctionCall]:
        head = HEAD.match(body)
        if not head:
            raise ValueError("a call begins with the name of its function")
        arguments = _Translator(body[head.end() :]).whole()
        return [FunctionCall(head[1], object_text(arguments))]

    def body_rule(self, writer: Writer, functions: Sequence[Function]) -> str:
        calls = []
        # Functions that are not strict all have one schema, whose rules are then written once.
        rules_by_schema: dict[str, str] = {}
        for name, parameters, field in functions:
            schema_text = json.dumps(parameters)
            if schema_text not in rules_by_schema:
                root = dict(parameters)
                definitions = root.pop("$defs", {})
                rules_by_schema[schema_text] = ValueRules(writer, definitions, field).value(root)
            head = literal(f"call:{name}")
            calls.append(f"{head} {rules_by_schema[schema_text]}")
        return writer.rules.rule(" | ".join(calls))


class _Translator:
    """Each method reads one thing and returns its JSON. Numbers keep their digits as written."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._position = 0

    def whole(self) -> str:
        value = self._value()
        if self._text[self._position :].strip():
            raise ValueError("the call must end after its arguments")
        return value

    def _value(self) -> str:
        if self._take("{"):
            return "{" + self._items(self._member, end="}") + "}"
        if self._take("["):
            return "[" + self._items(self._value, end="]") + "]"
        if string := self._match(STRING):
            return json.dumps(string[1], ensure_ascii=False)
        if scalar := self._match(SCALAR):
            return scalar[0]
        raise ValueError("a value must begin here")

    def _member(self) -> str:
        if string := self._match(STRING):
            key = string[1]
        elif bare := self._match(KEY):
            key = bare[0]
        else:
            raise ValueError("a key must begin here")
        if not self._take(":"):
            raise ValueError("a colon must follow a key")
        return f"{json.dumps(key, ensure_ascii=False)}: {self._value()}"

    def _items(self, read_item: Callable[[], str], end: str) -> str:
        items: list[str] = []
        while not self._take(end):
            if items and not self._take(","):
                raise ValueError(f"a comma or {end} must follow a value")
            items.append(read_item())
        return ", ".join(items)

    def _take(self, punctuation: str) -> bool:
        self._skip_space()
        found = self._text.startswith(punctuation, self._position)
        if found:
            self._position += len(punctuation)
        return found

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        self._skip_space()
        match = pattern.match(self._text, self._position)
        if match:
            self._position = match.end()
        return match

    def _skip_space(self) -> None:
        space = WHITE_SPACE.match(self._text, self._position)
        assert space
        self._position = space.end()
