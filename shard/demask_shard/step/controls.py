"""What only some requests ask of the sampler, and the details that it then adds to a summary."""

import enum
from typing import Any, Generic, NamedTuple

from numpy.typing import NDArray

from demask_common.settings import MAX_TOP_LOGPROBS
from demask_shard.step.segments import Array

# The logit of a token that may not be chosen. With minus infinity, a slice of the vocabulary that
# has no allowed token would get NaN for its normaliser.
RULED_OUT = -1e30
ALL_TOKENS = 1 << 24  # a top_k that cuts nothing


class CutOffs(NamedTuple):
    """They apply in this order, after the temperature. The likeliest token always stays."""

    top_k: int = ALL_TOKENS
    top_p: float = 1.0
    min_p: float = 0.0


class Adjustments(NamedTuple, Generic[Array]):
    """Changes to the logits of A distinct tokens, which apply in this order."""

    token_ids: Array  # [A] int32
    biases: Array  # [A] float32: what is added
    divisors: Array  # [A] float32: what divides a positive logit, and multiplies a negative one
    penalties: Array  # [A] float32: what is subtracted


HostAdjustments = Adjustments[NDArray[Any]]


class Measure(enum.IntEnum):
    """What a rule or a loop may need of a row besides its summary. It sees the adjusted logits."""

    NONE = 0
    RUNNERS_UP = 1  # the next two candidates, each drawn as if those before it did not exist
    MARGIN = 2  # the largest probability minus the second largest
    ENTROPY = 3
    # The entropy at the row's temperature. A kept embedding is then expected under it too.
    TEMPERED_ENTROPY = 4


class Controls(NamedTuple):
    """They hold for a run of rows."""

    rows: slice
    cut_offs: CutOffs | None = None
    adjustments: HostAdjustments | None = None
    wants_details: bool = False
    measure: Measure = Measure.NONE

    def shifted(self, by_rows: int) -> "Controls":
        return self._replace(rows=slice(self.rows.start + by_rows, self.rows.stop + by_rows))


# The *details* of a row are further columns after its summary. They tell of the model's own logits,
# before any adjustment. In a wave that has details, the rows that want none have zeros.
RANKED = MAX_TOP_LOGPROBS + 3  # The mask, "delete" and "insert" may be among the likeliest.
# These two are added to a log-probability from the summary, to make it the model's own.
GREEDY_SHIFT = 0
CANDIDATE_SHIFT = 1
TOP_IDS = slice(2, 2 + RANKED)
TOP_LOGPROBS = slice(2 + RANKED, 2 + 2 * RANKED)
# Any measure follows. The runners-up have the model's own log-probabilities.
MEASURED = TOP_LOGPROBS.stop  # the margin or the entropy
RUNNER_UP_IDS = slice(MEASURED, MEASURED + 2)
RUNNER_UP_LOGPROBS = slice(MEASURED + 2, MEASURED + 4)
DETAILS_WIDTH = RUNNER_UP_LOGPROBS.stop
