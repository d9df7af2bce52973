"""What goes into the engine and what comes out."""

import enum
from dataclasses import dataclass, field
from typing import NamedTuple

from demask.v1.shard_pb2 import Loan
from demask_common.settings import Settings
from demask_shard.decoding.answer import Finish, Scoring


@dataclass(frozen=True)
class Request:
    key: int  # unique among the requests of one engine
    prompt: list[int]
    max_tokens: int
    settings: Settings
    stop_ids: frozenset[int] = frozenset()
    drafts: bool = False
    logprobs: bool = False
    priority: int = 0
    cache_salt: str = ""
    grammar: str = ""  # in llguidance's form of Lark; it needs at least one stop id
    answer_tokens: int = 0  # The answer begins this many tokens before the prompt's end.
    logit_bias: dict[int, float] = field(default_factory=dict)
    top_logprobs: int = 0
    infill_ids: list[int] = field(default_factory=list)  # the answer, with masks in its holes
    scoring: Scoring | None = None
    return_tail: bool = False
    prefill_only: bool = False
    loan: Loan | None = None
    fingerprint: str = ""  # of the weights, for a loan's seal


@dataclass(frozen=True)
class Cancel:
    key: int


class Failure(enum.Enum):
    QUEUE_FULL = enum.auto()
    NOT_FINITE = enum.auto()  # the logits held NaN or infinity
    GRAMMAR = enum.auto()  # the request's grammar is invalid, or could not go on
    ENGINE = enum.auto()  # another engine than ours gave up
    DRAINED = enum.auto()  # the request outlasted the shard's drain


@dataclass
class Stats:
    """The fields of the Stats message, which documents them."""

    steps: int = 0
    forwards: int = 0
    cached_tokens: int = 0
    queue_seconds: float = 0.0
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    experts_touched: float = 0.0
    preemptions: int = 0
    pulled_tokens: int = 0


class Tail(NamedTuple):
    """The rest of the block in which an answer ended."""

    token_ids: list[int]
    logprobs: list[float]
    fixed_at: list[int]


@dataclass
class Update:
    """Progress on one request."""

    key: int
    token_ids: list[int] = field(default_factory=list)
    draft_ids: list[int] = field(default_factory=list)
    stats: Stats = field(default_factory=Stats)
    finish: Finish | None = None
    failure: Failure | None = None
    # On request, these have one entry for each of `token_ids`.
    logprobs: list[float] = field(default_factory=list)
    fixed_at: list[int] = field(default_factory=list)
    top_logprobs: list[dict[int, float]] = field(default_factory=list)
    tail: Tail | None = None
    loan: Loan | None = None  # It lasts until the request is cancelled.

    @property
    def last(self) -> bool:
        return bool(self.finish or self.failure)


@dataclass(frozen=True)
class Load:
    running: int = 0
    waiting: int = 0
    free_pages: int = 0
    total_pages: int = 0
    forwards: int = 0


@dataclass(frozen=True)
class Report:
    """Sent after every step."""

    updates: list[Update]
    load: Load
    seconds: float = 0.0  # that the step took
