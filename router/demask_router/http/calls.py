"""From the JSON body of a completion call to our requests."""

import reprlib
from dataclasses import dataclass
from typing import Any, TypeVar

from demask import Options, Prompt
from demask.requests import generate_request
from demask.v1 import inference_pb2 as pb
from demask_common.checks import resolve_decoding
from demask_router.http.errors import ApiError
from demask_router.model import Model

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
class Call:
    chat: bool
    requests: list[pb.GenerateRequest]  # one per choice
    choices_per_prompt: int
    stream: bool
    stream_usage: bool
    top_logprobs: int | None  # None if no log-probabilities are wanted


def read_call(body: dict[str, Any], chat: bool, model: Model, max_requests: int) -> Call:
    fields = {name: value for name, value in body.items() if value is not None}
    check_model(_take(fields, "model", str, ""), model)
    prompts = _take_prompts(fields, chat)
    n = _take(fields, "n", int, 1)
    most = min(MAX_CHOICES, max_requests)
    if not 1 <= n * len(prompts) <= most:
        raise ApiError(f"n must be at least 1, and times the number of prompts at most {most}", "n")
    stream = _take(fields, "stream", bool, False)
    stream_options = dict(_take(fields, "stream_options", dict, {}))
    stream_usage = _take(stream_options, "include_usage", bool, False)
    if any(stream_options.values()):
        raise ApiError("stream_options supports only include_usage", "stream_options")
    top_logprobs = _top_logprobs(fields, chat)
    if "max_completion_tokens" in fields:
        limit = _take(fields, "max_completion_tokens", int, 0)
        if fields.setdefault("max_tokens", limit) != limit:
            raise ApiError("max_tokens and max_completion_tokens disagree", "max_completion_tokens")

    options: Any = {name: fields.pop(name) for name in OPTIONS & fields.keys()}
    options["logprobs"] = top_logprobs is not None
    _refuse_the_rest(fields)
    requests = []
    for prompt in prompts:
        for index in range(n):
            requests.append(_nth_choice(generate_request(prompt, options), index))
    if top_logprobs and not _picks_the_likeliest(
        resolve_decoding(requests[0].decoding, model.info)
    ):
        name = "top_logprobs" if chat else "logprobs"
        raise ApiError(
            f"{name} of 1 needs temperature 0, without credit or a penalty; 0 always works", name
        )
    return Call(
        chat=chat,
        requests=requests,
        choices_per_prompt=n,
        stream=stream,
        stream_usage=stream_usage,
        top_logprobs=top_logprobs,
    )


def check_model(name: str, model: Model) -> None:
    """A caller may name the model with or without its owner, or not at all."""
    short_names = {known.rpartition("/")[2] for known in model.names}
    if name and name not in model.names | short_names:
        message = f"model {name!r:.80} is not served here; {model.info.name!r} is"
        raise ApiError(message, "model", status=404, code="model_not_found")


def _take(fields: dict[str, Any], name: str, kind: type[T], default: T) -> T:
    value: T = fields.pop(name, default)
    if type(value) is not kind:
        raise ApiError(f"{name} must be of type {kind.__name__}, not {reprlib.repr(value)}", name)
    return value


def _take_prompts(fields: dict[str, Any], chat: bool) -> list[Prompt]:
    if chat:
        return [_chat(_take(fields, "messages", list, []))]
    return _prompts(fields.pop("prompt", None))


def _chat(messages: list[Any]) -> Prompt:
    if not messages or not all(isinstance(message, dict) for message in messages):
        raise ApiError("messages must be a list of at least one message", "messages")
    turns = []
    for index, message in enumerate(messages):
        for name, value in message.items():
            if value and name not in ("role", "content"):
                raise ApiError(f"messages[{index}].{name:.80} is not supported", "messages")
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
    raise ApiError(
        f"messages[{index}].content must be text, or a list of parts of type 'text'", "messages"
    )


def _is_text_part(part: Any) -> bool:
    return (
        isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)
    )


def _prompts(prompt: Any) -> list[Prompt]:
    def is_one(value: Any) -> bool:
        return isinstance(value, str) or (
            isinstance(value, list) and all(type(item) is int for item in value)
        )

    if is_one(prompt):
        return [prompt]
    if isinstance(prompt, list) and all(map(is_one, prompt)):
        return prompt
    raise ApiError("prompt must be text, a list of token ids, or a list of either", "prompt")


def _top_logprobs(fields: dict[str, Any], chat: bool) -> int | None:
    name = "top_logprobs" if chat else "logprobs"
    wanted = _take(fields, "logprobs", bool, False) if chat else "logprobs" in fields
    count = _take(fields, name, int, 0)
    most = 1 if wanted else 0
    if not 0 <= count <= most:
        allowed = "0 or 1, and needs logprobs" if chat else "0 or 1"
        raise ApiError(f"{name} must be {allowed}: no other tokens are ranked", name)
    return count if wanted else None


def _picks_the_likeliest(decoding: pb.Decoding) -> bool:
    has_penalty = decoding.rule == "joint" and decoding.penalty_lambda
    return not (decoding.temperature or decoding.rule == "credit" or has_penalty)


def _refuse_the_rest(fields: dict[str, Any]) -> None:
    for name, value in fields.items():
        if name not in LABELS and value not in NEUTRAL.get(name, ()):
            unless = f" other than {NEUTRAL[name][0]!r}" if name in NEUTRAL else ""
            raise ApiError(f"{name:.80}{unless} is not supported", name[:80])


def _nth_choice(request: pb.GenerateRequest, index: int) -> pb.GenerateRequest:
    if request.decoding.HasField("seed"):
        # The sum wraps around, so that it stays a signed 64-bit integer.
        request.decoding.seed = (request.decoding.seed + index + 2**63) % 2**64 - 2**63
    return request
