"""From the geometry of segments to that of single tokens."""

import torch
from torch import Tensor

from demask_shard.kernels.batch import TokenBatch
from demask_shard.step.pages import NO_SLOT, PAGE_SIZE
from demask_shard.step.segments import GEOMETRY, Geometry, StepInputs


def place_tokens(inputs: StepInputs[Tensor]) -> TokenBatch:
    """Works out each token's position, slot and visible range. Padding gets NO_SLOT and zeros."""
    lengths = inputs.segments[:, GEOMETRY.length]
    by_token = inputs.segments.repeat_interleave(lengths, dim=0)
    segment: Geometry[Tensor] = Geometry._make(by_token.T)

    # Padding may lie between segments, so the nth real token need not be the step's nth.
    real_before = (lengths.cumsum(0) - lengths).repeat_interleave(lengths)
    offset = (torch.arange(len(by_token), device=lengths.device) - real_before).int()
    token = segment.first_token + offset
    position = segment.start + offset
    page = inputs.pages[position // PAGE_SIZE + segment.first_page]
    block_start = position - (position - segment.origin) % segment.block_length

    def padded(column: Tensor, filler: int = 0) -> Tensor:
        every_token = column.new_full([len(inputs.token_ids)], filler)
        every_token[token] = column
        return every_token

    return TokenBatch(
        inputs,
        positions=padded(position),
        slots=padded(page * PAGE_SIZE + position % PAGE_SIZE, NO_SLOT),
        kinds=padded(segment.kind),
        visible_from=padded((block_start - segment.lookback).clamp_min(0)),
        visible_to=padded(block_start + segment.block_length),
    )
