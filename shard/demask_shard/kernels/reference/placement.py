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
    count = len(by_token)

    token = torch.arange(count, dtype=torch.int32, device=inputs.segments.device)
    position = token - segment.first_token + segment.start
    page = inputs.pages[position // PAGE_SIZE + segment.first_page]
    block_start = position - (position - segment.origin) % segment.block_length

    def padded(column: Tensor, filler: int = 0) -> Tensor:
        return torch.nn.functional.pad(column, (0, len(inputs.token_ids) - count), value=filler)

    return TokenBatch(
        inputs,
        positions=padded(position),
        slots=padded(page * PAGE_SIZE + position % PAGE_SIZE, NO_SLOT),
        kinds=padded(segment.kind),
        visible_from=padded((block_start - segment.lookback).clamp_min(0)),
        visible_to=padded(block_start + segment.block_length),
    )
