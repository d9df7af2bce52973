"""From a text with holes to the positions that a shard sees."""

import asyncio
from collections.abc import Sequence
from typing import NamedTuple

from demask.errors import Reason, invalid, unsupported
from demask.v1 import inference_pb2 as pb
from demask_common.checks import check_token_ids, context_overflow, room_for_answer
from demask_router.model import Model
from demask_router.prompts import CHAT_FIELDS, check_text_size

MAX_PARTS = 4096
# A fill has no form of its own, and it is the router that ends one at a stop id.
UNSUPPORTED_FIELDS = ("json_schema", "regex", "choice", "grammar", "tools", "tool_choice", "drafts")
# With parts, these would say something that the parts say themselves.
PROMPT_FIELDS = ("chat", "text", "token_ids", "max_tokens", "suffix", *CHAT_FIELDS)


class Layout(NamedTuple):
    token_ids: list[int]  # with the mask id in the holes
    holes: list[range]


def check_infilling(request: pb.GenerateRequest, decoding: pb.Decoding, model: Model) -> None:
    """For a request that has a suffix, or that holds the options of an Infill."""
    info = model.info
    subject, field = ("suffix", "suffix") if request.suffix else ("infilling", "parts")
    if info.loop == "jacobi":
        raise unsupported(f"{subject} needs a diffusion model, and {info.name} is causal", field)
    if info.loop not in ("block_diffusion", "full_attention", "subblock"):
        raise unsupported(f"{subject} is not supported by the {info.loop} loop", field)
    if not info.has_infill:
        message = (
            f"{subject} is not supported by the sglang engine or by shards of an older release"
        )
        raise unsupported(message, field)
    if request.suffix and info.loop != "full_attention":
        reason = "under block diffusion an answer cannot see what follows it"
        raise unsupported(f"suffix is not supported by {info.name}: {reason}", "suffix")
    given = [each.name for each, _ in [*request.ListFields(), *decoding.ListFields()]]
    for name in (*UNSUPPORTED_FIELDS, "min_tokens", "return_tail"):
        if name in given:
            raise unsupported(f"{name} cannot go with {subject}", name)


def check_parts(request: pb.InfillRequest) -> None:
    if len(request.parts) > MAX_PARTS:
        raise invalid(f"parts has {len(request.parts)} parts; the limit is {MAX_PARTS}", "parts")
    for field, _ in request.options.ListFields():
        if field.name in PROMPT_FIELDS:
            message = f"{field.name} cannot go with parts, which hold the text and size the holes"
            raise invalid(message, field.name)
    if not any(part.HasField("hole") for part in request.parts):
        raise invalid("parts needs at least 1 hole", "parts", Reason.MISSING_REQUIRED_PARAMETER)


async def read_parts(parts: Sequence[pb.InfillPart], decoding: pb.Decoding, model: Model) -> Layout:
    check_text_size(sum(len(part.text) for part in parts), model)
    room = room_for_answer(0, decoding, model.info)
    return await asyncio.to_thread(_lay_out, parts, room, model)


async def read_suffix(
    request: pb.GenerateRequest, prompt_ids: Sequence[int], decoding: pb.Decoding, model: Model
) -> Layout:
    """The answer is a hole between the prompt and the suffix."""
    info = model.info
    tokenizer = model.tokenizer_for("suffix", "suffix")
    check_text_size(len(request.suffix), model)
    suffix_ids = await asyncio.to_thread(tokenizer.encode_text, request.suffix)
    given = len(prompt_ids) + len(suffix_ids)
    room = room_for_answer(given, decoding, info)
    if room < 1:
        cause = f"prompt and suffix are too long: their {given} tokens leave no room for an answer"
        raise context_overflow(info, cause, "suffix")

    size = min(info.default_max_tokens, room)
    if request.HasField("max_tokens"):
        size = request.max_tokens
    limit = f"max_tokens must be from 1 to {room}, not {size}"
    if size < 1:
        raise invalid(limit, "max_tokens")
    if size > room:
        raise context_overflow(info, f"{limit}: prompt and suffix have {given}", "max_tokens")
    hole = range(len(prompt_ids), len(prompt_ids) + size)
    return Layout([*prompt_ids, *[info.mask_id] * size, *suffix_ids], [hole])


def _lay_out(parts: Sequence[pb.InfillPart], room: int, model: Model) -> Layout:
    info = model.info
    layout = Layout(token_ids=[], holes=[])
    for index, part in enumerate(parts):
        field = f"parts[{index}]"
        given = _given_ids(part, field, model)
        start = len(layout.token_ids)
        if start + len(given) + part.hole > room:
            cause = f"parts is too long: it passes {room} positions in {field}"
            raise context_overflow(info, cause, "parts")
        layout.token_ids.extend(given or [info.mask_id] * part.hole)
        if part.hole:
            layout.holes.append(range(start, start + part.hole))
    return layout


def _given_ids(part: pb.InfillPart, field: str, model: Model) -> Sequence[int]:
    if part.HasField("text"):
        return model.tokenizer_for("text", field).encode_text(part.text)
    if part.HasField("token_ids"):
        check_token_ids(field, part.token_ids.ids, model.info)
        if model.info.mask_id in part.token_ids.ids:
            raise invalid(f"{field} holds the mask id {model.info.mask_id}: use a hole", field)
        return part.token_ids.ids
    if part.hole < 1:
        raise invalid(f"{field} must be text, token ids, or a hole of 1 token or more", field)
    return []
