"""From Python values to request messages."""

import math
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import grpc
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from demask.channels import MAX_MESSAGE_BYTES
from demask.decoding import DecodingOptions
from demask.errors import DemaskError, Reason, invalid
from demask.v1 import inference_pb2 as pb

Prompt = str | Sequence[int] | Sequence[Mapping[str, str]]
"""Raw text, token ids, or chat messages of the form {"role": ..., "content": ...}."""

M = TypeVar("M", bound=Message)

LONGEST_TIMEOUT = 1e8  # seconds; three years
SECRET_FIELDS = ("cache_salt",)  # An error never quotes these, because callers log errors.
TYPE_NAMES = {
    FieldDescriptor.TYPE_BOOL: "true or false",
    FieldDescriptor.TYPE_DOUBLE: "a number",
    FieldDescriptor.TYPE_INT32: "a 32-bit integer",
    FieldDescriptor.TYPE_INT64: "a 64-bit integer",
    FieldDescriptor.TYPE_STRING: "Unicode text",
}


class Options(DecodingOptions, total=False):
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


def generate_request(prompt: Prompt, options: Options) -> pb.GenerateRequest:
    known = Options.__annotations__.keys()
    unknown = options.keys() - known
    if unknown:
        name = min(unknown)
        message = f"{name} is not a supported setting; these are: {', '.join(known)}"
        raise invalid(message, name, Reason.UNKNOWN_PARAMETER)
    fields: dict[str, Any] = {**options, **_prompt_field(prompt)}
    if isinstance(fields.get("stop"), str):
        fields["stop"] = [fields["stop"]]
    decoding = {}
    for name in options:
        if name in pb.Decoding.DESCRIPTOR.fields_by_name:
            decoding[name] = fields.pop(name)
    request = build(pb.GenerateRequest, **fields, decoding=build(pb.Decoding, **decoding))
    _check_size(request)
    return request


def tokenize_request(prompt: Prompt, model: str | None = None) -> pb.TokenizeRequest:
    field = _prompt_field(prompt)
    if "token_ids" in field:
        raise invalid("prompt must be text or chat messages", "prompt")
    request = build(pb.TokenizeRequest, **field, model=model)
    _check_size(request)
    return request


def _check_size(request: Message) -> None:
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


def _message(index: int, fields: Mapping[str, Any]) -> pb.Message:
    try:
        return build(pb.Message, **{str(name): value for name, value in fields.items()})
    except DemaskError as error:
        path = f"messages[{index}]"
        message = f"{path}: {error.message}"
        raise DemaskError(error.code, message, error.reason, f"{path}.{error.field}") from None


def build(kind: type[M], /, **fields: Any) -> M:
    """Makes a message. Unlike protobuf's own errors, ours name the field."""
    message = kind()
    known = kind.DESCRIPTOR.fields_by_name
    for name, value in fields.items():
        # protobuf cannot even look up a name that is not valid Unicode.
        if not name.isascii() or name not in known:
            text = f"{name!r:.80} is not a field; these are: {', '.join(known)}"
            raise invalid(text, name[:80], Reason.UNKNOWN_PARAMETER)
        try:
            _refuse_lookalikes(kind, name, value)
            message.MergeFrom(kind(**{name: value}))
        except (TypeError, ValueError, OverflowError) as error:
            reason = _expectation(kind, name) or error
            if name in SECRET_FIELDS:
                raise invalid(f"{name} is not valid: {reason}", name) from None
            raise invalid(f"{name} cannot be {reprlib.repr(value)}: {reason}", name) from None
    return message


def _expectation(kind: type[Message], name: str) -> str | None:
    field = kind.DESCRIPTOR.fields_by_name.get(name)
    if field is None or field.type not in TYPE_NAMES:
        return None
    if field.is_repeated:
        return f"it takes a list, each item {TYPE_NAMES[field.type]}"
    return f"it takes {TYPE_NAMES[field.type]}"


def _refuse_lookalikes(kind: type[Message], name: str, value: Any) -> None:
    """protobuf would take True for 1, and a mapping for the list of its keys."""
    field = kind.DESCRIPTOR.fields_by_name.get(name)
    if field is None:
        return
    misplaced_bool = isinstance(value, bool) and field.type != field.TYPE_BOOL
    if misplaced_bool or isinstance(value, Mapping):
        raise TypeError("wrong type")


def deadline_in(timeout: float | None) -> float | None:
    """gRPC would take a timeout that overflows its clock for one that has passed."""
    if timeout is not None and math.isnan(timeout):
        raise invalid("timeout must be a number of seconds, not nan", "timeout")
    return None if timeout is None or timeout > LONGEST_TIMEOUT else timeout
