"""From Python values to request messages."""

import math
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

import grpc
from google.protobuf.message import Message

from demask.channels import MAX_MESSAGE_BYTES
from demask.decoding import DecodingOptions
from demask.errors import DemaskError, Reason, invalid
from demask.fields import as_list, build, json_text, within
from demask.tools import tool_call_message, tool_choice_message
from demask.v1 import inference_pb2 as pb

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]
"""Raw text, token ids, or chat messages of the form {"role": ..., "content": ...}."""

LONGEST_TIMEOUT = 1e8  # seconds; three years


class TemplateOptions(TypedDict, total=False):
    """The keywords that change how a chat is rendered. `tokenize` takes them too."""

    tools: Sequence[Mapping[str, Any]] | None
    chat_template_kwargs: Mapping[str, Any] | None
    continue_final_message: bool | None


class Options(DecodingOptions, TemplateOptions, total=False):
    """The keywords of `generate` and `stream`, documented in inference.proto.

    None means the model's default.
    """

    max_tokens: int | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    include_stop: bool | None
    ignore_eos: bool | None
    drafts: bool | None
    logprobs: bool | None
    shard: str | None
    priority: int | None
    cache_salt: str | None
    model: str | None
    json_schema: Mapping[str, Any] | str | None
    regex: str | None
    choice: Sequence[str] | None
    grammar: str | None
    any_key_order: bool | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    logit_bias: Mapping[int, float] | Mapping[str, float] | None
    top_logprobs: int | None
    suffix: str | None
    return_tail: bool | None


def generate_request(prompt: Prompt, options: Options) -> pb.GenerateRequest:
    request = request_without_prompt(options)
    request.MergeFrom(build(pb.GenerateRequest, **_prompt_field(prompt)))
    check_size(request)
    return request


def group_request(prompt: Prompt, n: int, options: Options) -> pb.GenerateGroupRequest:
    return build(pb.GenerateGroupRequest, request=generate_request(prompt, options), n=n)


def request_without_prompt(options: Options) -> pb.GenerateRequest:
    known = Options.__annotations__.keys()
    unknown = options.keys() - known
    if unknown:
        name = min(unknown)
        message = f"{name} is not a supported setting; these are: {', '.join(known)}"
        raise invalid(message, name, Reason.UNKNOWN_PARAMETER)
    fields = _field_values(options)
    logit_bias = fields.pop("logit_bias", None)
    decoding = {}
    for name in options:
        if name in pb.Decoding.DESCRIPTOR.fields_by_name:
            decoding[name] = fields.pop(name)
    request = build(pb.GenerateRequest, **fields, decoding=build(pb.Decoding, **decoding))
    if logit_bias is not None:
        _add_logit_bias(request, logit_bias)
    return request


def tokenize_request(
    prompt: Prompt, model: str | None, options: TemplateOptions
) -> pb.TokenizeRequest:
    field = _prompt_field(prompt)
    if "token_ids" in field:
        raise invalid("prompt must be text or chat messages", "prompt")
    request = build(pb.TokenizeRequest, **field, **_field_values(options), model=model)
    check_size(request)
    return request


def _field_values(options: Mapping[str, Any]) -> dict[str, Any]:
    """Converts the keywords whose form in Python differs from their field's."""
    values = dict(options)
    for name, value in options.items():
        if value is None:
            continue
        match name:
            case "stop" if isinstance(value, str):
                values[name] = [value]
            case "choice":
                values[name] = _choices(value)
            case "json_schema" | "chat_template_kwargs":
                values[name] = json_text(name, value)
            case "tools":
                values[name] = [json_text(name, tool) for tool in as_list(name, value)]
            case "tool_choice":
                values[name] = tool_choice_message(value)
    return values


def _add_logit_bias(request: pb.GenerateRequest, biases: Any) -> None:
    """JSON has only strings for keys, so an id may be spelled as one."""
    try:
        for key, bias in biases.items():
            if isinstance(key, bool) or isinstance(bias, bool):
                raise TypeError("protobuf would take True for 1")
            request.logit_bias[int(key) if isinstance(key, str) else key] = bias
    except (AttributeError, TypeError, ValueError, OverflowError):
        message = f"logit_bias must map token ids to numbers, not {reprlib.repr(biases)}"
        raise invalid(message, "logit_bias") from None


def _choices(value: Any) -> list[Any]:
    """On the wire, an empty list would look like no constraint at all."""
    choices = as_list("choice", value)
    if not choices:
        raise invalid("choice needs at least 1 string", "choice")
    return choices


def check_size(request: Message) -> None:
    """gRPC would refuse it too, but with no reason that tells it from a server that is full."""
    size = request.ByteSize()
    if size > MAX_MESSAGE_BYTES:
        raise DemaskError(
            grpc.StatusCode.RESOURCE_EXHAUSTED,
            f"the request has {size} bytes, which is larger than max {MAX_MESSAGE_BYTES}",
            Reason.REQUEST_TOO_LARGE,
        )


def _prompt_field(prompt: Prompt) -> dict[str, Any]:
    if isinstance(prompt, str):
        return {"text": prompt}
    items: Any = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    if not isinstance(items, Sequence) or isinstance(items, bytes):
        raise invalid(
            "prompt must be text, a list of token ids or a list of messages, "
            f"not {type(prompt).__name__}",
            "prompt",
        )
    if items and isinstance(items[0], Sequence):
        raise invalid(
            "prompt is a list of prompts, but a call takes one. Make a call for each: "
            "calls from threads or from AsyncClient share the model's steps",
            "prompt",
        )
    if items and all(isinstance(item, Mapping) for item in items):
        messages = [_message(index, item) for index, item in enumerate(items)]
        return {"chat": pb.Chat(messages=messages)}
    try:
        return {"token_ids": build(pb.TokenIds, ids=items)}
    except DemaskError as error:
        raise invalid(f"prompt token {error.message}", "prompt") from None


def _message(index: int, given: Mapping[str, Any]) -> pb.Message:
    fields = {str(name): value for name, value in given.items()}
    with within(f"messages[{index}]"):
        if fields.get("tool_calls") is not None:
            calls = as_list("tool_calls", fields["tool_calls"])
            fields["tool_calls"] = [tool_call_message(call) for call in calls]
        return build(pb.Message, **fields)


def deadline_in(timeout: float | None) -> float | None:
    """gRPC would take a timeout that overflows its clock for one that has passed."""
    if timeout is not None and math.isnan(timeout):
        raise invalid("timeout must be a number of seconds, not nan", "timeout")
    return None if timeout is None or timeout > LONGEST_TIMEOUT else timeout
