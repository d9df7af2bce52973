"""From the geometry of segments to that of single tokens.

On the host this would keep the GPU waiting.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from demask_shard.kernels.batch import TokenBatch
from demask_shard.step import pages, segments
from demask_shard.step.segments import StepInputs

PAGE_SIZE = tl.constexpr(pages.PAGE_SIZE)
NO_SLOT = tl.constexpr(pages.NO_SLOT)
GEOMETRY_WIDTH = tl.constexpr(segments.GEOMETRY_WIDTH)
FIRST_TOKEN, LENGTH, START, FIRST_PAGE, KIND, BLOCK_LENGTH, ORIGIN, LOOKBACK = map(
    tl.constexpr, segments.GEOMETRY
)

TOKENS_PER_PROGRAM = 32
SEGMENTS_PER_ROUND = 128


def place_tokens(inputs: StepInputs[Tensor]) -> TokenBatch:
    tokens = len(inputs.token_ids)
    columns = [torch.empty_like(inputs.token_ids) for _ in TokenBatch._fields[1:]]
    _place_tokens[(triton.cdiv(tokens, TOKENS_PER_PROGRAM),)](
        inputs.segments, inputs.pages, *columns, tokens, len(inputs.segments),
        TOKENS=TOKENS_PER_PROGRAM, SEGMENTS=SEGMENTS_PER_ROUND,
    )  # fmt: skip
    return TokenBatch(inputs, *columns)


@triton.jit(do_not_specialize=["token_count", "segment_count"])
def _place_tokens(
    segments: tl.tensor, pages: tl.tensor,
    positions: tl.tensor, slots: tl.tensor, kinds: tl.tensor, visible_from: tl.tensor,
    visible_to: tl.tensor, token_count: int, segment_count: int,
    TOKENS: tl.constexpr, SEGMENTS: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)

    # A token belongs to the last segment that begins at or before it.
    begun = tl.zeros([TOKENS], tl.int32)
    for first in range(0, segment_count, SEGMENTS):
        index = first + tl.arange(0, SEGMENTS)
        first_token = tl.load(
            segments + index * GEOMETRY_WIDTH + FIRST_TOKEN, index < segment_count, 0
        )
        length = tl.load(segments + index * GEOMETRY_WIDTH + LENGTH, index < segment_count, 0)
        has_begun = (length[None, :] > 0) & (first_token[None, :] <= token[:, None])
        begun += tl.sum(has_begun.to(tl.int32), 1)
    segment = segments + tl.maximum(begun - 1, 0) * GEOMETRY_WIDTH
    offset = token - tl.load(segment + FIRST_TOKEN)
    real = (offset >= 0) & (offset < tl.load(segment + LENGTH))

    position = tl.where(real, tl.load(segment + START) + offset, 0)
    page = tl.load(pages + tl.load(segment + FIRST_PAGE) + position // PAGE_SIZE, real, 0)
    block_length = tl.load(segment + BLOCK_LENGTH, real, 1)
    # Triton's remainder takes the sign of the dividend, and a position may lie before the origin.
    remainder = (position - tl.load(segment + ORIGIN)) % block_length
    block_start = position - tl.where(remainder < 0, remainder + block_length, remainder)

    inside = token < token_count
    tl.store(positions + token, position, inside)
    slot = tl.where(real, page * PAGE_SIZE + position % PAGE_SIZE, NO_SLOT)
    tl.store(slots + token, slot, inside)
    tl.store(kinds + token, tl.load(segment + KIND, real, 0), inside)
    tl.store(visible_from + token, tl.maximum(block_start - tl.load(segment + LOOKBACK), 0), inside)
    tl.store(visible_to + token, tl.where(real, block_start + block_length, 0), inside)
