"""The columns that describe one step to the model. All are int32 or float32."""

from typing import Generic, NamedTuple, TypeVar

from torch import Tensor

PAGE_SIZE = 32  # positions per KV page; a position's *slot* is page * PAGE_SIZE + position % PAGE_SIZE
NO_SLOT = -1
NO_MIX = -1.0

Array = TypeVar("Array")  # NumPy's in a plan, and torch's on the device


class TokenColumns(NamedTuple, Generic[Array]):
    """The inputs of one forward: T tokens from any number of requests, end to end."""

    token_ids: Array  # [T]
    positions: Array  # [T]
    slots: Array  # [T] where the token's KV goes; NO_SLOT marks padding, which touches no page and no expert
    horizons: Array  # [T] the token attends to its request's positions below this
    mix: Array  # [T] the token's share in a blend with the mask, or NO_MIX
    smoothing: Array  # [T] how much of the vector kept in the token's slot is added to its input
    tiles: Array  # [tiles, 3] runs of one request's tokens: first token, count, where its pages start in `pages`
    pages: Array  # the requests' page tables, end to end


class RowColumns(NamedTuple, Generic[Array]):
    """The R tokens of a forward that need a prediction."""

    tokens: Array  # [R] index into the TokenColumns
    temperatures: Array  # [R]
    noise_keys: Array  # [R, 2]
    keep_slots: Array  # [R] the slot that keeps the row's expected embedding, or NO_SLOT
    bias_spans: Array  # [R, 2] the row's first entry in `biases`, and how many it has
    biases: Array  # [entries, 2] float32 token id, and the amount added to its logit


TokenBatch = TokenColumns[Tensor]
RowBatch = RowColumns[Tensor]


class AttentionWork(NamedTuple):
    """A step's tiles, divided once for all layers in the way that an implementation of attention likes."""

    pieces: Tensor  # each row begins with a tile's columns
    joins: Tensor  # one row for each tile that has several pieces


class Summary(NamedTuple):
    """All that decoding needs of one row of logits. On the device it is a float32 row with these columns."""

    log_norm: float  # logsumexp of the raw logits, the mask's included
    greedy_id: float  # argmax of the raw logits; neither it nor the candidate is ever the mask
    greedy_logit: float
    biased_log_norm: float  # logsumexp after the row's biases
    candidate_id: float  # argmax of the scores: biased logit + temperature * Gumbel noise
    candidate_score: float
    candidate_logit: float  # biased


SUMMARY_WIDTH = len(Summary._fields)
