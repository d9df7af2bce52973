"""How likely a continuation is."""

import reprlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

from demask.errors import DemaskError, Reason, invalid
from demask.fields import build
from demask.requests import Options, Prompt, TemplateOptions, check_size, generate_request
from demask.v1 import inference_pb2 as pb

Continuation = str | Sequence[int]
"""Raw text or token ids."""


class ScoreOptions(TemplateOptions, total=False):
    """The keywords of `score`, documented in inference.proto."""

    method: str | None
    samples: int | None
    seed: int | None
    top_logprobs: int | None
    model: str | None
    shard: str | None
    priority: int | None
    cache_salt: str | None


@dataclass(frozen=True)
class Score:
    logprob: float  # in nats: the sum of `token_logprobs`
    token_ids: list[int]  # the continuation's
    token_logprobs: list[float]
    top_logprobs: list[dict[int, float]]  # on request, the likeliest ids at each position
    usage: pb.Usage
    stats: pb.Stats
    model: str
    weights_version: str

    @classmethod
    def from_message(cls, message: pb.ScoreResponse) -> "Score":
        tops = [dict(zip(top.token_ids, top.logprobs, strict=True)) for top in message.top_logprobs]
        return cls(
            logprob=message.logprob,
            token_ids=list(message.token_ids),
            token_logprobs=list(message.token_logprobs),
            top_logprobs=tops,
            usage=message.ending.usage,
            stats=message.ending.stats,
            model=message.ending.model,
            weights_version=message.ending.weights_version,
        )


def score_request(
    prompt: Prompt, continuation: Continuation, options: ScoreOptions
) -> pb.ScoreRequest:
    known = ScoreOptions.__annotations__
    if unknown := options.keys() - known.keys():
        message = f"{min(unknown)} does not apply to scoring, which takes: {', '.join(known)}"
        raise invalid(message, min(unknown), Reason.UNKNOWN_PARAMETER)
    others: dict[str, Any] = dict(options)
    own = {name: others.pop(name, None) for name in ("method", "samples")}
    request = build(pb.ScoreRequest, **own, **_continuation_field(continuation))
    request.context.CopyFrom(generate_request(prompt, cast(Options, others)))
    check_size(request)
    return request


def _continuation_field(continuation: Continuation) -> dict[str, Any]:
    if isinstance(continuation, str):
        return {"text": continuation}
    ids = continuation.tolist() if hasattr(continuation, "tolist") else continuation
    try:
        if isinstance(ids, list | tuple):
            return {"token_ids": build(pb.TokenIds, ids=ids)}
    except DemaskError as error:
        raise invalid(f"continuation token {error.message}", "continuation") from None
    message = f"continuation must be text or token ids, not {reprlib.repr(continuation)}"
    raise invalid(message, "continuation")
