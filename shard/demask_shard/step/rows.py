"""What the sampler is asked, and what it answers.

A *row* is a token of the step that needs a prediction.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Generic, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from demask_shard.step.controls import Controls
from demask_shard.step.pages import NO_SLOT
from demask_shard.step.segments import Array

NO_BIAS = -1  # the id in unused entries of a row's biases


class Rows(NamedTuple, Generic[Array]):
    """The sampler's inputs for R rows."""

    tokens: Array  # [R] int32: the row's place among the step's tokens
    temperatures: Array  # [R] float32
    noise_keys: Array  # [R, 2] int32
    keep_slots: Array  # [R] int32: the slot that keeps the row's expected embedding, or NO_SLOT
    bias_ids: Array  # [R, K] int32: token ids whose logits are changed, or NO_BIAS
    bias_amounts: Array  # [R, K] float32: what is added to those logits


HostRows = Rows[NDArray[Any]]

# One bit for each token id, from the lowest bit of the first word on. A set bit allows its token.
Bitmask = NDArray[np.int32]


class HeadInputs(NamedTuple):
    """What goes through the head at once.

    Bitmasks and controls are kept apart from the columns, because few rows have them.
    """

    rows: HostRows
    bitmasks: Mapping[int, Bitmask]  # by the index of the row
    controls: Sequence[Controls] = ()


class Summary(NamedTuple, Generic[Array]):
    """The sampler's outputs: all that decoding needs of a row's logits.

    On the device they are the columns of one float32 matrix. A *score* is a biased logit plus the
    temperature times Gumbel noise. Neither the greedy token nor the candidate is ever the mask.
    Under a bitmask, every column but `log_norm` looks at the allowed tokens alone. Under
    adjustments, the adjusted logits count as the raw ones. Cut-offs change only the candidate.
    """

    log_norm: Array  # logsumexp of the raw logits, the mask's included
    greedy_id: Array  # argmax of the raw logits
    greedy_logit: Array
    greedy_score: Array
    biased_log_norm: Array  # logsumexp after the row's biases
    candidate_id: Array  # argmax of the scores
    candidate_logit: Array
    candidate_biased_logit: Array
    candidate_score: Array


SUMMARY_WIDTH = len(Summary._fields)
COLUMN: Summary[int] = Summary._make(range(SUMMARY_WIDTH))  # the index of each column

Summaries = NDArray[np.float32]  # [R, SUMMARY_WIDTH], and then any details


def greedy_rows(tokens: ArrayLike) -> HostRows:
    """Rows that ask only for the most probable token. Other rows start from these."""
    places = np.asarray(tokens, np.int32)
    count = len(places)
    return Rows(
        tokens=places,
        temperatures=np.zeros(count, np.float32),
        noise_keys=np.zeros((count, 2), np.int32),
        keep_slots=np.full(count, NO_SLOT, np.int32),
        bias_ids=np.zeros((count, 0), np.int32),
        bias_amounts=np.zeros((count, 0), np.float32),
    )


def join_rows(groups: Sequence[HostRows]) -> HostRows:
    """Puts groups of rows end to end, and widens their biases to the widest."""
    if len(groups) == 1:
        return groups[0]
    width = max(rows.bias_ids.shape[1] for rows in groups)
    widened = [
        rows._replace(
            bias_ids=widen(rows.bias_ids, width, NO_BIAS),
            bias_amounts=widen(rows.bias_amounts, width, 0),
        )
        for rows in groups
    ]
    return Rows._make(np.concatenate(columns) for columns in zip(*widened, strict=True))


def widen(values: NDArray[Any], width: int, filler: float) -> NDArray[Any]:
    """Pads the last axis to that width."""
    if values.shape[-1] == width:
        return values
    wider = np.full((*values.shape[:-1], width), filler, values.dtype)
    wider[..., : values.shape[-1]] = values
    return wider
