"""One section that holds all the calls of a turn, as LLaDA2.2 writes."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from demask_common.grammar.constraints import json_rule
from demask_common.grammar.rules import SPACE, literal
from demask_router.structure.syntaxes.syntax import (
    DECODER,
    Function,
    FunctionCall,
    Syntax,
    Writer,
    object_text,
    spaced,
)

BEGIN = "<|tool_call_begin|>"
ARGUMENTS = "<|tool_call_argument_begin|>"
END = "<|tool_call_end|>"
HEAD = re.compile(
    rf"\s*{re.escape(BEGIN)}\s*(?:functions\.)?([\w.-]+):\d+\s*{re.escape(ARGUMENTS)}\s*"
)
TAIL = re.compile(rf"\s*{re.escape(END)}\s*")


class Sections(Syntax):
    signs = ("<|tool_calls_section_begin|>",)
    opening = "<|tool_calls_section_begin|>"
    closing = "<|tool_calls_section_end|>"
    inner_markers = (BEGIN, ARGUMENTS, END)

    def parse(self, body: str, parameters: Mapping[str, Any]) -> list[FunctionCall]:
        calls: list[FunctionCall] = []
        position = 0
        while position < len(body) or not calls:
            head = HEAD.match(body, position)
            if not head:
                raise ValueError("a call must begin here")
            _, end = DECODER.raw_decode(body, head.end())
            tail = TAIL.match(body, end)
            if not tail:
                raise ValueError("the call must end here")
            calls.append(FunctionCall(head[1], object_text(body[head.end() : end])))
            position = tail.end()
        return calls

    def body_rule(self, writer: Writer, functions: Sequence[Function]) -> str:
        calls = []
        for name, parameters, field in functions:
            label = writer.rules.terminal(f"{literal(f'functions.{name}:')} /[0-9]{{1,6}}/")
            arguments = json_rule(writer.rules, parameters, field, writer.any_key_order)
            calls.append(spaced(label, writer.marker(ARGUMENTS), arguments))
        any_call = writer.rules.rule(" | ".join(calls))
        call = writer.rules.rule(f"{writer.marker(BEGIN)} {any_call} {writer.marker(END)} {SPACE}")
        return f"{SPACE} {call}{'+' if writer.parallel else ''}"

    def history_id(self, name: str, number: int) -> str:
        return f"functions.{name}:{number}"
