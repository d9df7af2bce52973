"""Tool calls and tool choices, between OpenAI's form in Python and their messages."""

import reprlib
from collections.abc import Mapping
from typing import Any, Literal, TypedDict

from demask.errors import invalid
from demask.fields import as_list, build, json_text, within
from demask.v1 import inference_pb2 as pb


class FunctionCall(TypedDict):
    name: str
    arguments: str  # a JSON object


class ToolCall(TypedDict):
    """It has OpenAI's form, so it can go back into the history as it is."""

    id: str
    type: Literal["function"]
    function: FunctionCall


def tool_call_of(message: pb.ToolCall) -> ToolCall:
    function = FunctionCall(name=message.name, arguments=message.arguments)
    return ToolCall(id=message.id, type="function", function=function)


def tool_call_message(call: Any) -> pb.ToolCall:
    match call:
        case {"function": {"name": name} as function}:
            with within("tool_calls"):
                arguments = json_text("arguments", function.get("arguments", {}))
                return build(pb.ToolCall, id=call.get("id"), name=name, arguments=arguments)
    form = '{"id": ..., "function": {"name": ..., "arguments": ...}}'
    raise invalid(f"a tool call has the form {form}, not {reprlib.repr(call)}", "tool_calls")


def tool_choice_message(choice: str | Mapping[str, Any]) -> pb.ToolChoice:
    match choice:
        case "auto" | "none" | "required":
            return pb.ToolChoice(mode=choice)
        case {"type": "function"}:
            mode, names = "function", [_function_name(choice)]
        case {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}} if tools:
            names = [_function_name(tool) for tool in as_list("tool_choice", tools)]
        case _:
            expected = "auto, none, required, a function or allowed_tools"
            message = f"tool_choice must be {expected}, not {reprlib.repr(choice)}"
            raise invalid(message, "tool_choice")
    with within("tool_choice"):
        return build(pb.ToolChoice, mode=mode, names=names)


def _function_name(tool: Any) -> str:
    match tool:
        case {"function": {"name": str(name)}}:
            return name
    form = '{"type": "function", "function": {"name": ...}}'
    message = f"tool_choice names a function as {form}, not {reprlib.repr(tool)}"
    raise invalid(message, "tool_choice")
