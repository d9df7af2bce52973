"""From the JSON body of a completion call to our requests."""

import reprlib
from dataclasses import dataclass
from typing import Any, TypeVar

from demask import Options, Prompt
from demask.errors import DemaskError, Reason, invalid, unsupported
from demask.requests import build, generate_request
from demask.v1 import inference_pb2 as pb
from demask_common.checks import resolve_decoding
from demask_router.model import Model
from demask_router.validation import check_message_count, check_prompt_length

T = TypeVar("T")

MAX_CHOICES = 128
OPTIONS = Options.__annotations__.keys() - {"drafts", "logprobs"}
# These fields ask nothing of the answer.
LABELS = ("user", "metadata", "safety_identifier", "prompt_cache_key")
# We cannot honour these fields. Each is listed with the values at which it asks for nothing.
NEUTRAL: dict[str, tuple[Any, ...]] = {
    "top_p": (1,),
    "top_k": (0, -1),
    "min_p": (0,),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "logit_bias": ({},),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "parallel_tool_calls": (True, False),
    "reasoning_effort": ("none",),
    "service_tier": ("auto", "default"),
    "store": (False,),
    "echo": (False,),
    "best_of": (1,),
    "suffix": ("",),
}


@dataclass(frozen=True)
class Body:
    chat: bool
    requests: list[pb.GenerateRequest]  # one per prompt
    n: int  # choices for each prompt
    stream: bool
    stream_usage: bool
    top_logprobs: int | None  # None if no log-probabilities are wanted


def read_body(body: dict[str, Any], chat: bool, model: Model, max_requests: int) -> Body:
    fields = {name: value for name, value in body.items() if value is not None}
    prompts = _take_prompts(fields, chat, model)
    n = _take(fields, "n", int, 1)
    most = min(MAX_CHOICES, max_requests)
    if not 1 <= n * len(prompts) <= most:
        raise invalid(f"n must be at least 1, and times the number of prompts at most {most}", "n")
    stream = _take(fields, "stream", bool, False)
    stream_options = dict(_take(fields, "stream_options", dict, {}))
    stream_usage = _take(stream_options, "include_usage", bool, False)
    if any(stream_options.values()):
        raise invalid("stream_options supports only include_usage", "stream_options")
    top_logprobs = _top_logprobs(fields, chat)
    if "max_completion_tokens" in fields:
        limit = _take(fields, "max_completion_tokens", int, 0)
        if fields.setdefault("max_tokens", limit) != limit:
            raise invalid("max_tokens and max_completion_tokens disagree", "max_completion_tokens")

    options: Any = {name: fields.pop(name) for name in OPTIONS & fields.keys()}
    options["logprobs"] = top_logprobs is not None
    _refuse_the_rest(fields)
    requests = [generate_request(prompt, options) for prompt in prompts]
    if top_logprobs and not _picks_the_likeliest(
        resolve_decoding(requests[0].decoding, model.info)
    ):
        name = "top_logprobs" if chat else "logprobs"
        raise invalid(
            f"{name} of 1 needs temperature 0, without credit or a penalty; 0 always works", name
        )
    return Body(
        chat=chat,
        requests=requests,
        n=n,
        stream=stream,
        stream_usage=stream_usage,
        top_logprobs=top_logprobs,
    )


def model_name(body: dict[str, Any]) -> str:
    name = body.get("model")
    return "" if name is None else build(pb.GenerateRequest, model=name).model


def in_http_terms(error: DemaskError, body: dict[str, Any]) -> DemaskError:
    """Names the field at fault as the body does, and by its top level alone."""
    if error.field is None or error.field in body:
        return error
    field = error.field.partition("[")[0]
    message = error.message
    if field in ("prompt", "text"):
        field = "messages" if "messages" in body else "prompt"
    if field == "max_tokens" and "max_completion_tokens" in body:
        field = "max_completion_tokens"
        message = f"{field}: {message}"
    return DemaskError(error.code, message, error.reason, field)


def _take(fields: dict[str, Any], name: str, kind: type[T], default: T) -> T:
    value: T = fields.pop(name, default)
    if type(value) is not kind:
        raise invalid(f"{name} must be of type {kind.__name__}, not {reprlib.repr(value)}", name)
    return value


def _take_prompts(fields: dict[str, Any], chat: bool, model: Model) -> list[Prompt]:
    """Lengths are checked first, so that an oversized list is never walked."""
    if chat:
        messages = _take(fields, "messages", list, [])
        check_message_count(len(messages), model)
        return [_chat(messages)]
    prompt = fields.pop("prompt", None)
    is_several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    prompts = prompt if is_several else [prompt]
    if len(prompts) > MAX_CHOICES:
        raise invalid(f"prompt has {len(prompts)} prompts; the limit is {MAX_CHOICES}", "prompt")
    for each in prompts:
        if isinstance(each, list):
            check_prompt_length(len(each), model)
        if not _is_prompt(each):
            raise invalid("prompt must be text, a list of token ids, or a list of either", "prompt")
    return prompts


def _chat(messages: list[Any]) -> Prompt:
    if not messages or not all(isinstance(message, dict) for message in messages):
        raise invalid("messages must be a list of at least one message", "messages")
    turns = []
    for index, message in enumerate(messages):
        for name, value in message.items():
            if value and name not in ("role", "content"):
                raise unsupported(f"messages[{index}].{name:.80} is not supported", "messages")
        role = message.get("role", "")
        if role == "developer":
            role = "system"
        turns.append({"role": role, "content": _text_of(message.get("content"), index)})
    return turns


def _text_of(content: Any, index: int) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list) and all(_is_text_part(part) for part in content):
        return "".join(part["text"] for part in content)
    raise invalid(
        f"messages[{index}].content must be text, or a list of parts of type 'text'", "messages"
    )


def _is_text_part(part: Any) -> bool:
    return (
        isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)
    )


def _is_prompt(value: Any) -> bool:
    if isinstance(value, list):
        return all(type(item) is int for item in value)
    return isinstance(value, str)


def _top_logprobs(fields: dict[str, Any], chat: bool) -> int | None:
    name = "top_logprobs" if chat else "logprobs"
    wanted = _take(fields, "logprobs", bool, False) if chat else "logprobs" in fields
    count = _take(fields, name, int, 0)
    most = 1 if wanted else 0
    if not 0 <= count <= most:
        allowed = "0 or 1, and needs logprobs" if chat else "0 or 1"
        raise invalid(f"{name} must be {allowed}: no other tokens are ranked", name)
    return count if wanted else None


def _picks_the_likeliest(decoding: pb.Decoding) -> bool:
    has_penalty = decoding.rule == "joint" and decoding.penalty_lambda
    return not (decoding.temperature or decoding.rule == "credit" or has_penalty)


def _refuse_the_rest(fields: dict[str, Any]) -> None:
    for name, value in fields.items():
        if name not in LABELS and value not in NEUTRAL.get(name, ()):
            unless = f" other than {NEUTRAL[name][0]!r}" if name in NEUTRAL else ""
            reason = Reason.UNSUPPORTED_PARAMETER if name in NEUTRAL else Reason.UNKNOWN_PARAMETER
            raise invalid(f"{name:.80}{unless} is not supported", name[:80], reason)
