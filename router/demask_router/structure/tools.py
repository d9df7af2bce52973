"""The tools that a request offers, and which of them the model may call."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from demask.errors import invalid, unsupported
from demask.v1 import inference_pb2 as pb
from demask_common.json_input import load_object

MAX_TOOLS = 512
NAME = re.compile(r"[A-Za-z0-9_.-]{1,128}")
MODES = ("auto", "none", "required", "function")
NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: dict[str, Any]
    strict: bool | None
    field: str  # where the request has its parameters


@dataclass(frozen=True)
class Calls:
    """The calls that an answer may hold."""

    tools: tuple[Tool, ...]
    forced: bool
    parallel: bool

    @property
    def needs_grammar(self) -> bool:
        return self.forced or any(tool.strict for tool in self.tools)


def load_tools(texts: Sequence[str]) -> list[dict[str, Any]]:
    """The tools as the caller wrote them, which is how a template gets them."""
    if len(texts) > MAX_TOOLS:
        raise invalid(f"tools has {len(texts)} tools; the limit is {MAX_TOOLS}", "tools")
    tools = []
    names = set()
    for index, text in enumerate(texts):
        tool = load_object(text, f"tools[{index}]")
        name = _check_tool(tool, f"tools[{index}]")
        if name in names:
            raise invalid(f"tools has two functions named {name}", f"tools[{index}].function.name")
        names.add(name)
        tools.append(tool)
    return tools


def _check_tool(tool: dict[str, Any], path: str) -> str:
    if tool.get("type", "function") != "function":
        message = f"{path}.type must be 'function', not {tool['type']!r:.40}"
        raise unsupported(message, f"{path}.type")
    function = tool.get("function")
    path += ".function"
    if not isinstance(function, dict):
        raise invalid(f"{path} must be an object with a name", path)
    _refuse_misplaced_keys(tool, path)
    name = function.get("name")
    if not isinstance(name, str) or not NAME.fullmatch(name):
        expected = "1 to 128 ASCII letters, digits, dots, dashes or underscores"
        raise invalid(f"{path}.name must have {expected}, not {name!r:.40}", f"{path}.name")
    for key, kind, expected in (
        ("description", str, "text"),
        ("parameters", dict, "a JSON schema"),
        ("strict", bool, "true or false"),
    ):
        if not isinstance(function.get(key), kind | None):
            raise invalid(f"{path}.{key} must be {expected}", f"{path}.{key}")
    return name


def _refuse_misplaced_keys(tool: dict[str, Any], path: str) -> None:
    """Other keys go to the template as they are, but these would leave a schema unenforced."""
    for key in ("parameters", "strict"):
        if key in tool:
            raise invalid(f"{key} belongs inside {path}, not beside it", f"{path}.{key}")
    function = tool["function"]
    unknown = function.keys() - {"name", "description", "parameters", "strict", "return"}
    if unknown and "parameters" not in function:
        message = f"{path} has {min(unknown)!r:.40} but no parameters, where its schema belongs"
        raise invalid(message, f"{path}.parameters")


def allowed_calls(request: pb.GenerateRequest, offered: Sequence[dict[str, Any]]) -> Calls | None:
    mode = request.tool_choice.mode or "auto"
    chosen = set(request.tool_choice.names)
    if mode not in MODES:
        message = f"tool_choice must be one of {', '.join(MODES)}, not {mode!r:.40}"
        raise invalid(message, "tool_choice")
    if mode == "function" and len(chosen) != 1:
        raise invalid("tool_choice must name exactly one function", "tool_choice")
    functions = [tool["function"] for tool in offered]
    if unknown := chosen - {function["name"] for function in functions}:
        message = f"tool_choice names {min(unknown)!r:.140}, which is not among the tools"
        raise invalid(message, "tool_choice")
    if mode == "required" and not offered:
        raise invalid("tool_choice requires a call, but there are no tools", "tool_choice")
    if mode == "none" or not offered:
        return None

    tools = tuple(
        Tool(
            name=function["name"],
            parameters=function.get("parameters") or NO_PARAMETERS,
            strict=function.get("strict"),
            field=f"tools[{index}].function.parameters",
        )
        for index, function in enumerate(functions)
        if function["name"] in chosen or not chosen
    )
    parallel = request.parallel_tool_calls or not request.HasField("parallel_tool_calls")
    return Calls(tools, forced=mode != "auto", parallel=parallel and mode != "function")
