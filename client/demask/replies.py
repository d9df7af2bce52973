"""From response messages to Python values."""

from dataclasses import dataclass, field
from typing import Any

from demask.tools import ToolCall, tool_call_of
from demask.v1 import inference_pb2 as pb

FINISH_REASONS = {
    pb.FINISH_REASON_STOP: "stop",
    pb.FINISH_REASON_LENGTH: "length",
    pb.FINISH_REASON_TOOL_CALLS: "tool_calls",
}


@dataclass(frozen=True)
class Tail:
    """What the model wrote in an answer's last block after `token_ids`, from any stop id on."""

    token_ids: list[int]
    logprobs: list[float]
    fixed_at: list[int]

    @classmethod
    def from_message(cls, message: pb.Tail) -> "Tail":
        return cls(list(message.token_ids), list(message.logprobs), list(message.fixed_at))


@dataclass(frozen=True)
class Reply:
    """A whole answer."""

    text: str
    token_ids: list[int]
    logprobs: list[float]  # one per token if asked for, as is the next
    fixed_at: list[int]
    finish_reason: str  # "stop", "length" or "tool_calls"
    usage: pb.Usage
    stats: pb.Stats
    seed: int
    request_id: str
    shard: str
    failovers: int
    # These tell what answered. They are empty from a server of an older release.
    model: str = ""
    dtype: str = ""
    quantization: str = ""
    revision: str = ""
    # Neither of these two is a part of `text`.
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    stop_string: str = ""  # the one that ended the answer, if any did
    # On request, for each token, the log-probabilities of the likeliest tokens by their ids.
    top_logprobs: list[dict[int, float]] = field(default_factory=list)
    tail: Tail | None = None  # with return_tail
    weights_version: str = ""  # empty until `Admin.update_weights` has named one

    @classmethod
    def from_message(cls, message: pb.GenerateResponse) -> "Reply":
        return cls(**_content(message), **_ending(message.ending))


@dataclass(frozen=True)
class Event:
    """One event of a stream.

    It holds what it adds to the answer, so joining the text, ids, reasoning or tool calls of all
    events gives those of a Reply. A draft adds nothing. Nor does the last event, which alone has
    `finish_reason` and the other fields that default to None.
    """

    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    fixed_at: list[int] = field(default_factory=list)
    draft: pb.Draft | None = None
    finish_reason: str | None = None
    usage: pb.Usage | None = None
    stats: pb.Stats | None = None
    seed: int | None = None
    request_id: str | None = None
    shard: str | None = None
    failovers: int | None = None
    model: str | None = None
    dtype: str | None = None
    quantization: str | None = None
    revision: str | None = None
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    stop_string: str | None = None
    top_logprobs: list[dict[int, float]] = field(default_factory=list)
    tail: Tail | None = None
    weights_version: str | None = None

    @classmethod
    def from_message(cls, message: pb.GenerateStreamResponse) -> "Event":
        if message.HasField("draft"):
            return cls(draft=message.draft)
        if message.HasField("ending"):
            return cls(**_ending(message.ending))
        return cls(**_content(message.commit))


def _content(message: pb.Commit | pb.GenerateResponse) -> dict[str, Any]:
    return {
        "text": message.text,
        "token_ids": list(message.token_ids),
        "logprobs": list(message.logprobs),
        "fixed_at": list(message.fixed_at),
        "reasoning": message.reasoning,
        "tool_calls": [tool_call_of(call) for call in message.tool_calls],
        "top_logprobs": [
            dict(zip(top.token_ids, top.logprobs, strict=True)) for top in message.top_logprobs
        ],
    }


def _ending(ending: pb.Ending) -> dict[str, Any]:
    return {
        "finish_reason": FINISH_REASONS[ending.finish_reason],
        "usage": ending.usage,
        "stats": ending.stats,
        "seed": ending.seed,
        "request_id": ending.request_id,
        "shard": ending.shard,
        "failovers": ending.failovers,
        "model": ending.model,
        "dtype": ending.dtype,
        "quantization": ending.quantization,
        "revision": ending.revision,
        "weights_version": ending.weights_version,
        "stop_string": ending.stop_string,
        "tail": Tail.from_message(ending.tail) if ending.HasField("tail") else None,
    }
