"""<tool_call><function=f><parameter=x>value</parameter></function></tool_call>, as Nemotron writes.

A string is written bare, so only the function's schema tells "5" from 5.
"""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from demask.errors import unsupported
from demask_common.grammar.constraints import json_rule
from demask_common.grammar.rules import ANY_TEXT, Rules, literal, one_of, regex
from demask_common.grammar.schemas import Schema, constants_of, resolve
from demask_router.structure.syntaxes.syntax import (
    DECODER,
    Function,
    FunctionCall,
    Syntax,
    Writer,
)

FUNCTION = re.compile(r"\s*<function=([^<>\n]+)>\s*(.*)</function>\s*", re.DOTALL)
PARAMETER = re.compile(r"<parameter=([^<>\n]+)>(.*?)</parameter>\s*", re.DOTALL)
PARAMETER_END = "</parameter>"
TYPE_NAMES = {
    dict: "object",
    list: "array",
    str: "string",
    type(None): "null",
    bool: "boolean",
    int: "number",
    float: "number",
}
PYTHON_SPELLINGS = {"True": "true", "False": "false", "None": "null"}  # as templates print them
PARAMETERS_KEYWORDS = {"type", "properties", "required", "additionalProperties", "$defs"}
STRING_KEYWORDS = {"type", "minLength", "maxLength", "pattern"}


class XmlCalls(Syntax):
    signs = ("<tool_call>", "<function=", "<parameter=")
    opening = "<tool_call>"
    closing = "</tool_call>"

    def is_inside_value(self, body: str) -> bool:
        return "<parameter=" in body.rpartition(PARAMETER_END)[2]

    def parse(self, body: str, parameters: Mapping[str, Any]) -> list[FunctionCall]:
        function = FUNCTION.fullmatch(body)
        if not function:
            raise ValueError("a call holds one function")
        name, rest = function.groups()
        root = parameters.get(name, {})
        properties = _follow(root, root).get("properties")
        members = []
        position = 0
        while position < len(rest):
            parameter = PARAMETER.match(rest, position)
            if not parameter:
                raise ValueError("a function holds only parameters")
            key, text = parameter.groups()
            schema = properties.get(key) if isinstance(properties, dict) else None
            value = _typed(text.removeprefix("\n").removesuffix("\n"), _types(schema, root))
            members.append(f"{json.dumps(key, ensure_ascii=False)}: {value}")
            position = parameter.end()
        return [FunctionCall(name, "{" + ", ".join(members) + "}")]

    def body_rule(self, writer: Writer, functions: Sequence[Function]) -> str:
        calls = []
        for function in functions:
            head = literal(f"\n<function={function.name}>\n")
            tail = literal("</function>\n")
            calls.append(f"{head} {_ParameterRules(writer, function).all()} {tail}")
        return writer.rules.rule(" | ".join(calls))


def _follow(schema: Any, root: Any) -> Schema:
    """The schema that a reference names. No one has checked that either is valid."""
    if isinstance(schema, dict) and isinstance(schema.get("$ref"), str):
        steps = schema["$ref"].split("/")[1:]
        schema = root
        for step in steps:
            schema = schema.get(step) if isinstance(schema, dict) else None
    return schema if isinstance(schema, dict) else {}


def _types(schema: Any, root: Any) -> list[Any]:
    """The types that a schema names, in any of its branches."""
    types: list[Any] = []
    unread = [schema]
    seen = set()
    while unread:
        branch = _follow(unread.pop(), root)
        if id(branch) in seen:
            continue
        seen.add(id(branch))
        declared = branch.get("type", [])
        types += declared if isinstance(declared, list) else [declared]
        if "const" in branch or isinstance(branch.get("enum"), list):
            types += [TYPE_NAMES[type(value)] for value in constants_of(branch)]
        for keyword in ("anyOf", "oneOf", "allOf"):
            if isinstance(branch.get(keyword), list):
                unread += branch[keyword]
    return ["number" if name == "integer" else name for name in types]


def _typed(text: str, types: list[Any]) -> str:
    """The JSON for a bare value. It is a string unless it reads as another type that may stand."""
    as_json = PYTHON_SPELLINGS.get(text.strip(), text.strip())
    with suppress(ValueError):
        kind = TYPE_NAMES[type(DECODER.decode(as_json))]
        if "string" not in types or (kind != "string" and kind in types):
            return as_json
    return json.dumps(text, ensure_ascii=False)


class _ParameterRules:
    def __init__(self, writer: Writer, function: Function) -> None:
        self._rules: Rules = writer.rules
        self._any_key_order = writer.any_key_order
        self._field = function.field
        root = dict(function.parameters)
        self._definitions = root.pop("$defs", {})
        self._schema = resolve(root, self._definitions)

    def all(self) -> str:
        schema = self._schema
        if self._any_key_order:
            message = "any_key_order is not supported in this model's tool calls"
            raise unsupported(message, "any_key_order")
        if others := schema.keys() - PARAMETERS_KEYWORDS:
            raise self._refusal(f"{min(others)} at its top level")
        additional = schema.get("additionalProperties", True)
        required = schema.get("required", [])
        properties = dict(schema.get("properties", {}))
        if not properties and not required and additional is not False:
            head = self._rules.terminal(r'"<parameter=" /[^<>\n]+/ ">\n"')
            return self._rules.rule(f"{head} {self._value(additional)}") + "*"
        for key in required:
            properties.setdefault(key, additional)
        parts = []
        for key, inner in properties.items():
            if not re.fullmatch(r"[^<>\n]+", key):
                raise self._refusal(f"the key {key!r:.40}")
            head = literal(f"<parameter={key}>\n")
            part = self._rules.rule(f"{head} {self._value(inner)}")
            parts.append(part if key in required else f"{part}?")
        return " ".join(parts)

    def _refusal(self, what: str) -> Exception:
        message = f"{self._field} uses {what}, which this model's tool calls cannot be held to"
        return unsupported(message, self._field)

    def _value(self, schema: Any) -> str:
        """The rule for a value and the end of its parameter."""
        texts, others = self._split(schema)
        branches = []
        if texts:
            # One terminal takes all bare texts, since the lexer would stop at the first of several.
            allowed = f"({' | '.join(texts)}) & {self._rules.text_without([PARAMETER_END])}"
            branches.append(self._rules.text_through(f"\n{PARAMETER_END}", allowed))
        if others:
            whole = {"anyOf": others, "$defs": self._definitions}
            value = json_rule(self._rules, whole, self._field, any_key_order=False)
            end = literal("\n" + PARAMETER_END)
            branches.append(f"{value} {end}")
        return self._rules.rule(f'({" | ".join(branches)}) "\\n"')

    def _split(self, schema: Any) -> tuple[list[str], list[Any]]:
        """Terminals for the strings that fit a schema, and schemas for the other values."""
        schema = resolve(schema, self._definitions)
        if schema is True or schema == {}:
            return [ANY_TEXT], []
        if schema is False:
            raise self._refusal("a parameter that nothing fits")
        if schema.keys() == {"anyOf"}:
            splits = [self._split(branch) for branch in schema["anyOf"]]
            texts = [text for some, _ in splits for text in some]
            return texts, [other for _, some in splits for other in some]
        types = schema.get("type", [])
        types = [types] if isinstance(types, str) else types
        if types and "string" not in types:
            return [], [schema]
        if schema.keys() - {"type"} in ({"const"}, {"enum"}):
            strings = [value for value in constants_of(schema) if isinstance(value, str)]
            others = [value for value in constants_of(schema) if not isinstance(value, str)]
            texts = [one_of(strings)] if strings else []
            return texts, [{"allOf": [schema, {"enum": others}]}] if others else []
        if not types:
            raise self._refusal("a parameter without a type")
        other_types = [name for name in types if name != "string"]
        return [self._string(schema)], [schema | {"type": other_types}] if other_types else []

    def _string(self, schema: Schema) -> str:
        if others := schema.keys() - STRING_KEYWORDS:
            raise self._refusal(f"{min(others)} on a string parameter")
        text = f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/"
        if pattern := schema.get("pattern"):
            # A pattern may match anywhere, but one that matches the whole text fits too.
            anchored = pattern.startswith("^") or pattern.endswith("$")
            match = regex(pattern) if anchored else f"{ANY_TEXT} {regex(pattern)} {ANY_TEXT}"
            text += f" & ({match})"
        return f"({text})"
