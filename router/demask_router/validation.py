"""From a caller's request to one that a shard can run."""

import asyncio
import secrets
from collections.abc import Sequence
from copy import copy
from typing import NamedTuple

from demask.errors import invalid
from demask.v1 import inference_pb2 as pb
from demask.v1 import shard_pb2
from demask_common.checks import (
    check_generation,
    check_token_ids,
    context_overflow,
    drop_idle_settings,
    refuse_unknown_fields,
    resolve_decoding,
    room_for_answer,
)
from demask_router.infilling.layout import check_infilling, read_parts, read_suffix
from demask_router.model import Model
from demask_router.prompts import read_prompt
from demask_router.structure.form import Form
from demask_router.structure.planning import form_of, grammar_of

MAX_STOPS = 16
MAX_STOP_CHARACTERS = 256
MAX_STOP_IDS = 256


class Prepared(NamedTuple):
    request: shard_pb2.ShardGenerateRequest
    form: Form = Form()
    holes: Sequence[range] = ()  # Only infilling has any.

    def given_ids(self, mask_id: int) -> Sequence[int]:
        """All the tokens that the caller gave."""
        later = [token_id for token_id in self.request.infill_ids if token_id != mask_id]
        return [*self.request.prompt_ids, *later] if later else self.request.prompt_ids


async def prepare(
    request: pb.GenerateRequest, model: Model, parts: Sequence[pb.InfillPart] = ()
) -> Prepared:
    """`parts` stand in for the request's prompt."""
    info = model.info
    check_chat_length(request.chat, model)
    refuse_unknown_fields(request)
    prepared = _without_prompt(request, model)
    if parts or request.suffix:
        return await _prepare_infilling(request, parts, prepared, model)

    prompt = await read_prompt(request, model)
    check_prompt_length(len(prompt.token_ids), model)
    form = form_of(request, prompt, model)
    prepared.prompt_ids.extend(prompt.token_ids)
    if request.HasField("max_tokens"):
        prepared.max_tokens = request.max_tokens
    else:
        room = room_for_answer(len(prompt.token_ids), prepared.decoding, info)
        prepared.max_tokens = min(info.default_max_tokens, room)
    _fit_default_min_tokens(request, prepared, 0 if form.needs_grammar else prepared.max_tokens)
    check_generation(prepared, info)
    if form.needs_grammar and prepared.decoding.min_tokens:
        message = f"min_tokens cannot go with {form.field}, whose grammar says where an answer ends"
        raise invalid(message, "min_tokens")
    prepared.grammar = await grammar_of(request, form, model)  # The costliest check comes last.
    return Prepared(prepared, form)


def _without_prompt(request: pb.GenerateRequest, model: Model) -> shard_pb2.ShardGenerateRequest:
    _check_stops(request, model)
    decoding = resolve_decoding(request.decoding, model.info)
    if model.info.loop == "canvas" and not decoding.temperature:
        # This loop has no greedy mode. The nearest thing is its own schedule with a fixed seed.
        decoding.MergeFrom(pb.Decoding(temperature=1, seed=decoding.seed))
    drop_idle_settings(decoding)
    if not decoding.HasField("seed"):
        decoding.seed = secrets.randbits(53)  # what JSON numbers hold exactly
    return shard_pb2.ShardGenerateRequest(
        decoding=decoding,
        stop_token_ids=_stop_ids(request, model),
        fingerprint=model.fingerprint,
        drafts=request.drafts,
        logprobs=request.logprobs or request.top_logprobs > 0 or request.return_tail,
        return_tail=request.return_tail,
        top_logprobs=request.top_logprobs,
        logit_bias=request.logit_bias,
        priority=request.priority,
        cache_salt=request.cache_salt,
    )


def _fit_default_min_tokens(
    request: pb.GenerateRequest, prepared: shard_pb2.ShardGenerateRequest, most: int
) -> None:
    """A model's default gives way to the request, whereas the caller's own value is refused."""
    if not request.decoding.HasField("min_tokens") and prepared.decoding.min_tokens > most:
        prepared.decoding.min_tokens = max(0, most)
        drop_idle_settings(prepared.decoding)


async def _prepare_infilling(
    request: pb.GenerateRequest,
    parts: Sequence[pb.InfillPart],
    prepared: shard_pb2.ShardGenerateRequest,
    model: Model,
) -> Prepared:
    _fit_default_min_tokens(request, prepared, 0)
    check_infilling(request, prepared.decoding, model)
    if parts:
        layout = await read_parts(parts, prepared.decoding, model)
    else:
        prompt = await read_prompt(request, model)
        layout = await read_suffix(request, prompt.token_ids, prepared.decoding, model)
    first_hole = layout.holes[0].start
    prepared.prompt_ids.extend(layout.token_ids[:first_hole])
    prepared.infill_ids.extend(layout.token_ids[first_hole:])
    prepared.max_tokens = len(prepared.infill_ids)
    check_generation(prepared, model.info)
    return Prepared(prepared, holes=layout.holes)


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


def check_chat_length(chat: pb.Chat, model: Model) -> None:
    check_message_count(len(chat.messages), model)
    calls = sum(len(message.tool_calls) for message in chat.messages)
    if calls > model.info.context_length:
        raise context_overflow(model.info, f"prompt is too long: it has {calls} calls", "prompt")


def check_message_count(count: int, model: Model) -> None:
    """Each message takes a position at least, so a longer chat is refused without being read."""
    if count > model.info.context_length:
        raise context_overflow(model.info, f"prompt is too long: it has {count} messages", "prompt")


async def detokenize(request: pb.DetokenizeRequest, model: Model) -> str:
    tokenizer = model.tokenizer_for("Detokenize", "token_ids")
    count, limit = len(request.token_ids), model.info.context_length
    if count > limit:
        raise invalid(f"token_ids has {count} ids; the limit is {limit}", "token_ids")
    check_token_ids("token_ids", request.token_ids, model.info)
    return await asyncio.to_thread(tokenizer.decode, request.token_ids, request.keep_control_tokens)


def _stop_ids(request: pb.GenerateRequest, model: Model) -> list[int]:
    """The request's stop ids, the control tokens that its stop strings spell, and the model's."""
    stop_ids = list(request.stop_token_ids)
    if model.tokenizer:
        stop_ids += model.tokenizer.textless_ids(request.stop)
    if not request.ignore_eos:
        stop_ids += model.info.stop_token_ids
    return stop_ids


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
