"""Texts with holes."""

import reprlib
from collections.abc import Sequence
from dataclasses import dataclass

from demask.errors import invalid
from demask.fields import as_list, build, within
from demask.replies import Reply
from demask.requests import Options, check_size, request_without_prompt
from demask.v1 import inference_pb2 as pb


@dataclass(frozen=True)
class Hole:
    """Room for at most `max_tokens` tokens. A stop id or a stop string ends its fill early."""

    max_tokens: int


Part = str | Sequence[int] | Hole
"""Raw text, token ids or a hole."""


@dataclass(frozen=True)
class Infilled:
    fills: list[Reply]  # one for each hole

    @classmethod
    def from_message(cls, message: pb.InfillResponse) -> "Infilled":
        return cls([Reply.from_message(fill) for fill in message.fills])


def infill_request(parts: Sequence[Part], options: Options) -> pb.InfillRequest:
    request = pb.InfillRequest(options=request_without_prompt(options))
    for index, part in enumerate(as_list("parts", parts)):
        with within(f"parts[{index}]"):
            request.parts.append(_part_message(part))
    check_size(request)
    return request


def _part_message(part: Part) -> pb.InfillPart:
    match part:
        case Hole():
            return build(pb.InfillPart, hole=part.max_tokens)
        case str():
            return build(pb.InfillPart, text=part)
        case list() | tuple():
            return pb.InfillPart(token_ids=build(pb.TokenIds, ids=part))
    raise invalid(f"it must be text, token ids or a Hole, not {reprlib.repr(part)}", None)
