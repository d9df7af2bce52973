"""From a request's chat or text to token ids."""

import asyncio
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from demask.errors import Reason, invalid, unsupported
from demask.v1 import inference_pb2 as pb
from demask_common.checks import context_overflow
from demask_common.json_input import load_object
from demask_router.model import Model
from demask_router.structure.syntaxes import Syntax, syntax_of
from demask_router.structure.tools import load_tools
from demask_router.tokenizer import ModelTokenizer

Request = pb.GenerateRequest | pb.TokenizeRequest

ROLES = ("system", "user", "assistant", "tool")  # templates drop other roles without a word
CHAT_FIELDS = ("tools", "chat_template_kwargs", "continue_final_message")
# This is far above any real text's ratio. A prompt beyond it is refused without being tokenized.
CHARACTERS_PER_POSITION = 32
# Up to this length, tokenizing takes the event loop less time than handing the text to a thread.
INLINE_CHARACTERS = 500
TEMPLATE_COST = 50  # characters per message
OWN_CALL_ID = re.compile(r"call_[0-9a-f]{24}")


@dataclass(frozen=True)
class Prompt:
    token_ids: Sequence[int]
    tools: Sequence[dict[str, Any]] = ()
    forbids_thinking: bool = False


async def read_prompt(request: Request, model: Model) -> Prompt:
    if request.HasField("chat"):
        return await _read_chat(request, model)
    if not request.WhichOneof("prompt"):
        raise invalid(
            "prompt is missing: set chat, text or token_ids",
            "prompt",
            Reason.MISSING_REQUIRED_PARAMETER,
        )
    for field in CHAT_FIELDS:
        if getattr(request, field):
            raise invalid(f"{field} needs a chat, because only the chat template reads it", field)
    if isinstance(request, pb.GenerateRequest) and request.HasField("token_ids"):
        return Prompt(request.token_ids.ids)
    tokenizer = model.tokenizer_for("a text prompt", "prompt")
    check_text_size(len(request.text), model)
    return await _run(lambda: Prompt(tokenizer.encode_text(request.text)), len(request.text))


async def _read_chat(request: Request, model: Model) -> Prompt:
    tokenizer = model.tokenizer_for("a chat prompt", "messages")
    messages = request.chat.messages
    if not model.info.has_chat_template:
        raise unsupported(
            f"a chat prompt needs a chat template, and {model.info.name} has none: send raw text",
            "messages",
        )
    if not messages:
        raise invalid("prompt is empty: a chat needs at least 1 message", "messages")
    template = tokenizer.template
    assert template
    if request.tools and "tools" not in template.variables:
        message = f"tools is not supported by {model.info.name}: its chat template has no tools"
        raise unsupported(message, "tools")
    characters = 0
    for index, turn in enumerate(messages):
        _check_message(turn, f"messages[{index}]", template.reads_key("tool_calls"))
        characters += len(turn.content) + len(turn.reasoning) + len(turn.name)
        characters += len(turn.tool_call_id) + sum(call.ByteSize() for call in turn.tool_calls)
    if not any(turn.content or turn.tool_calls for turn in messages):
        raise invalid(
            "prompt is empty: the content of the messages needs at least 1 character", "messages"
        )
    characters += sum(map(len, request.tools)) + len(request.chat_template_kwargs)
    check_text_size(characters, model)
    cost = characters + TEMPLATE_COST * len(messages)
    return await _run(partial(_render_chat, request, tokenizer), cost)


def _check_message(message: pb.Message, path: str, template_has_calls: bool) -> None:
    if message.role not in ROLES:
        raise invalid(
            f"{path}.role must be one of {', '.join(ROLES)}, not {message.role!r:.40}",
            f"{path}.role",
        )
    field = f"{path}.tool_calls"
    if message.tool_calls and message.role != "assistant":
        raise invalid(f"{field} is only for an assistant's turn", field)
    if message.tool_calls and not template_has_calls:
        raise unsupported(f"{field} is not supported: the chat template has no tools", field)


def _render_chat(request: Request, tokenizer: ModelTokenizer) -> Prompt:
    tools = load_tools(request.tools)
    variables = {}
    if request.chat_template_kwargs:
        variables = load_object(request.chat_template_kwargs, "chat_template_kwargs")
    token_ids = tokenizer.encode_chat(
        _turns(request.chat.messages, syntax_of(tokenizer.template_text)),
        tools=tools,
        variables=variables,
        continue_final_message=request.continue_final_message,
    )
    return Prompt(token_ids, tools, forbids_thinking=variables.get("enable_thinking") is False)


def _turns(messages: Sequence[pb.Message], syntax: Syntax | None) -> list[dict[str, Any]]:
    """The messages in the form that templates are written for. A field that is unset is absent."""
    turns = []
    model_ids: dict[str, str] = {}  # the model's own names for the calls, by the ids that we gave
    calls = 0
    for index, message in enumerate(messages):
        turn: dict[str, Any] = {"role": message.role, "content": message.content}
        if message.name:
            turn["name"] = message.name
        if message.reasoning:  # Templates know it by three names.
            for key in ("reasoning", "reasoning_content", "thinking"):
                turn[key] = message.reasoning
        if message.tool_call_id:
            turn["tool_call_id"] = model_ids.get(message.tool_call_id, message.tool_call_id)
        for number, call in enumerate(message.tool_calls):
            if syntax and OWN_CALL_ID.fullmatch(call.id):
                model_ids[call.id] = syntax.history_id(call.name, calls) or call.id
            calls += 1
            path = f"messages[{index}].tool_calls[{number}]"
            entry = _call_entry(call, model_ids.get(call.id, call.id), path)
            turn.setdefault("tool_calls", []).append(entry)
        turns.append(turn)
    return turns


def _call_entry(call: pb.ToolCall, call_id: str, path: str) -> dict[str, Any]:
    if not call.name:
        raise invalid(f"{path} needs the name of its function", f"{path}.name")
    arguments = load_object(call.arguments or "{}", f"{path}.arguments")
    entry = {"type": "function", "function": {"name": call.name, "arguments": arguments}}
    return {"id": call_id, **entry} if call_id else entry


async def _run(encode: Callable[[], Prompt], characters: int) -> Prompt:
    return encode() if characters <= INLINE_CHARACTERS else await asyncio.to_thread(encode)


def check_text_size(characters: int, model: Model) -> None:
    context_length = model.info.context_length
    if characters > context_length * CHARACTERS_PER_POSITION:
        most = context_length * CHARACTERS_PER_POSITION
        cause = f"prompt is too long: it has {characters} characters, of at most {most}"
        raise context_overflow(model.info, cause, "prompt")
