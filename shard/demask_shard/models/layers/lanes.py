"""An attention group's view of a step.

Under data-parallel attention, a step's tokens lie in equal *lanes*, one for each group. All ranks
hold the states of all lanes, and share the work of everything but attention. Pages are numbered
through all the groups, and a rank's cache holds its own group's run of them.
"""

from torch import Tensor

from demask_shard.kernels.batch import TokenBatch
from demask_shard.parallel.split import Split
from demask_shard.step.pages import NO_SLOT, PAGE_SIZE
from demask_shard.step.segments import Geometry, StepInputs


def own_lane(split: Split, tokens: int) -> slice:
    length = tokens // split.attention_groups
    return slice(split.attention_group * length, (split.attention_group + 1) * length)


def within_lane(batch: TokenBatch, lane: slice, own_slots: int) -> TokenBatch:
    """The batch as if the lane were the whole step. Its shapes suit a CUDA graph."""
    inputs = batch.inputs
    segments = inputs.segments.clone()
    segment: Geometry[Tensor] = Geometry._make(segments.T)
    is_own = (segment.first_token >= lane.start) & (segment.first_token < lane.stop)
    segment.first_token.sub_(lane.start)
    segments *= is_own[:, None]  # The other lanes' records become padding.

    slots = batch.slots[lane]
    return TokenBatch(
        StepInputs(
            token_ids=inputs.token_ids[lane],
            blend=inputs.blend[lane],
            smoothing=inputs.smoothing[lane],
            segments=segments,
            pages=inputs.pages % (own_slots // PAGE_SIZE),
        ),
        positions=batch.positions[lane],
        slots=slots.where(slots == NO_SLOT, slots % own_slots),
        kinds=batch.kinds[lane],
        visible_from=batch.visible_from[lane],
        visible_to=batch.visible_to[lane],
    )
