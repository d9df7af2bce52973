"""A step's tokens as the kernels see them."""

from typing import NamedTuple

from torch import Tensor

from demask_shard.step.segments import StepInputs


class TokenBatch(NamedTuple):
    """A step's inputs, and what each token's segment implies for it. The columns are [T] int32."""

    inputs: StepInputs[Tensor]
    positions: Tensor
    # The token's KV goes to this slot. Padding has NO_SLOT, and touches no page and no expert.
    slots: Tensor
    kinds: Tensor  # the Pass of its segment
    visible_from: Tensor  # the first position that it attends to
    visible_to: Tensor  # the position after the last


class AttentionWork(NamedTuple):
    """A step's attention, divided once for all layers of one shape.

    Each implementation has its own columns.
    """

    tasks: Tensor
    merges: Tensor  # one row for each query tile that several tasks share
