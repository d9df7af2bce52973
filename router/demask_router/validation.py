"""From a caller's request to one that a shard can run."""

import asyncio
import secrets
from collections.abc import Callable, Sequence
from copy import copy
from functools import partial

from demask.errors import Reason, invalid, unsupported
from demask.v1 import inference_pb2 as pb
from demask.v1 import shard_pb2
from demask_common.checks import (
    check_generation,
    context_overflow,
    refuse_unknown_fields,
    resolve_decoding,
    room_for_answer,
)
from demask_router.model import Model

ROLES = ("system", "user", "assistant", "tool")  # templates drop other roles without a word
MAX_STOPS = 16
MAX_STOP_CHARACTERS = 256
MAX_STOP_IDS = 256
# This is far above any real text's ratio. A prompt beyond it is refused without being tokenized.
CHARACTERS_PER_POSITION = 32
# Up to this length, tokenizing takes the event loop less time than handing the text to a thread.
INLINE_CHARACTERS = 500
TEMPLATE_COST = 50  # characters per message


async def prepare(request: pb.GenerateRequest, model: Model) -> shard_pb2.ShardGenerateRequest:
    info = model.info
    check_message_count(len(request.chat.messages), model)
    refuse_unknown_fields(request)
    _check_stops(request, model)
    decoding = resolve_decoding(request.decoding, info)
    if not decoding.HasField("seed"):
        decoding.seed = secrets.randbits(53)  # what JSON numbers hold exactly

    prompt = await _prompt_ids(request, model)
    check_prompt_length(len(prompt), model)
    if request.HasField("max_tokens"):
        max_tokens = request.max_tokens
    else:
        room = room_for_answer(len(prompt), decoding.block_length, info)
        max_tokens = min(info.default_max_tokens, room)
    prepared = shard_pb2.ShardGenerateRequest(
        prompt_ids=prompt,
        max_tokens=max_tokens,
        decoding=decoding,
        stop_token_ids=_stop_ids(request, model),
        fingerprint=model.fingerprint,
        drafts=request.drafts,
        logprobs=request.logprobs,
        priority=request.priority,
        cache_salt=request.cache_salt,
    )
    check_generation(prepared, info)
    return prepared


def nth_choice(
    prepared: shard_pb2.ShardGenerateRequest, number: int, request_id: str
) -> shard_pb2.ShardGenerateRequest:
    """Choice i is the answer for the seed plus i."""
    request = copy(prepared)
    request.request_id = request_id
    # The sum wraps around, so that it stays a signed 64-bit integer.
    request.decoding.seed = (request.decoding.seed + number + 2**63) % 2**64 - 2**63
    return request


def check_prompt_length(tokens: int, model: Model) -> None:
    if tokens > model.info.context_length:
        raise context_overflow(model.info, f"prompt is too long: it has {tokens} tokens", "prompt")


def check_message_count(count: int, model: Model) -> None:
    """Each message takes a position at least, so a longer chat is refused without being read."""
    if count > model.info.context_length:
        raise context_overflow(model.info, f"prompt is too long: it has {count} messages", "prompt")


async def _prompt_ids(request: pb.GenerateRequest, model: Model) -> Sequence[int]:
    if request.HasField("token_ids"):
        return request.token_ids.ids
    return await encode_prompt(request, model)


def _stop_ids(request: pb.GenerateRequest, model: Model) -> list[int]:
    """The request's stop ids, the control tokens that its stop strings spell, and the model's."""
    stop_ids = list(request.stop_token_ids)
    if model.tokenizer:
        stop_ids += model.tokenizer.textless_ids(request.stop)
    if not request.ignore_eos:
        stop_ids += model.info.stop_token_ids
    return stop_ids


async def encode_prompt(
    request: pb.GenerateRequest | pb.TokenizeRequest, model: Model
) -> list[int]:
    if request.HasField("text"):
        tokenizer = model.tokenizer_for("a text prompt", "prompt")
        _check_size(len(request.text), model)
        return await _encode(partial(tokenizer.encode_text, request.text), len(request.text))
    if not request.HasField("chat"):
        raise invalid(
            "prompt is missing: set chat, text or token_ids",
            "prompt",
            Reason.MISSING_REQUIRED_PARAMETER,
        )

    tokenizer = model.tokenizer_for("a chat prompt", "messages")
    messages = request.chat.messages
    if not model.info.has_chat_template:
        raise unsupported(
            f"a chat prompt needs a chat template, and {model.info.name} has none: send raw text",
            "messages",
        )
    if not messages:
        raise invalid("prompt is empty: a chat needs at least 1 message", "messages")
    for index, message in enumerate(messages):
        if message.role not in ROLES:
            raise invalid(
                f"messages[{index}].role must be one of {', '.join(ROLES)}, "
                f"not {message.role!r:.40}",
                f"messages[{index}].role",
            )
    characters = sum(len(message.content) for message in messages)
    if not characters:
        raise invalid(
            "prompt is empty: the content of the messages needs at least 1 character", "messages"
        )
    _check_size(characters, model)
    return await _encode(
        partial(tokenizer.encode_chat, messages), characters + TEMPLATE_COST * len(messages)
    )


async def _encode(encode: Callable[[], list[int]], characters: int) -> list[int]:
    return encode() if characters <= INLINE_CHARACTERS else await asyncio.to_thread(encode)


def _check_size(characters: int, model: Model) -> None:
    context_length = model.info.context_length
    if characters > context_length * CHARACTERS_PER_POSITION:
        most = context_length * CHARACTERS_PER_POSITION
        cause = f"prompt is too long: it has {characters} characters, of at most {most}"
        raise context_overflow(model.info, cause, "prompt")


def _check_stops(request: pb.GenerateRequest, model: Model) -> None:
    if len(request.stop_token_ids) > MAX_STOP_IDS:
        raise invalid(
            f"stop_token_ids has {len(request.stop_token_ids)} ids; the limit is {MAX_STOP_IDS}",
            "stop_token_ids",
        )
    if model.info.HasField("mask_id") and model.info.mask_id in request.stop_token_ids:
        raise invalid(
            f"stop_token_ids holds the mask id {model.info.mask_id}, which no answer contains",
            "stop_token_ids",
        )
    if len(request.stop) > MAX_STOPS:
        raise invalid(f"stop has {len(request.stop)} strings; the limit is {MAX_STOPS}", "stop")
    for index, stop in enumerate(request.stop):
        model.tokenizer_for("stop", "stop")
        if not 1 <= len(stop) <= MAX_STOP_CHARACTERS:
            raise invalid(
                f"stop[{index}] must have from 1 to {MAX_STOP_CHARACTERS} characters, "
                f"not {len(stop)}",
                f"stop[{index}]",
            )
