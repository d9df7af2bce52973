from dataclasses import dataclass

from demask_shard.step.segments import UNLIMITED


@dataclass(frozen=True, kw_only=True)
class Traits:
    """What loops and rules must know of the model."""

    mask_id: int  # NO_MASK if it has none
    vocab_size: int
    context_length: int = UNLIMITED
    shift: int = (
        0  # The row of position p scores position p + shift, where attention is not causal.
    )
    indel_ids: tuple[
        int, ...
    ] = ()  # "delete" and "insert", if it has them. No answer holds either.
