"""Iteration smoothing.

A mask's input also carries the embedding that an earlier step expected there.

The sampler keeps those embeddings on the device, one for each slot.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from demask_common.settings import Settings
from demask_shard.decoding.loops.masked import DenoisingCohort
from demask_shard.step.rows import HostRows, greedy_rows, join_rows
from demask_shard.step.segments import Segment

# Each step lowers the threshold from 1, and raises the weight from FIRST_WEIGHT, by RAMP.
FIRST_WEIGHT = 0.15
RAMP = 0.02


class Smoothing:
    """One request's weights for its kept embeddings."""

    def __init__(self, settings: Settings, length: int, mask_id: int) -> None:
        self._settings = settings
        self._mask_id = mask_id
        self._weights = np.zeros(length, np.float32)  # 0 where no step has kept an embedding

    def rule_settings(self, step: int) -> Settings:
        return replace(self._settings, threshold=max(self._settings.threshold, 1 - RAMP * step))

    def apply(self, segment: Segment) -> None:
        is_mask = segment.token_ids == self._mask_id
        segment.smoothing = self._weights[segment.start : segment.end] * is_mask

    def record(self, segment: Segment, step: int) -> None:
        """That step keeps a new embedding for every mask in the segment."""
        weight = min(self._settings.cont_weight, FIRST_WEIGHT + RAMP * step)
        self._weights[segment.start : segment.end] = weight


class SmoothingCohort(DenoisingCohort):
    """Every mask that is forwarded keeps its expected embedding, also the masks after the block."""

    def _make_rows(self, first_tokens: Sequence[int]) -> HostRows:
        in_blocks = super()._make_rows(first_tokens)
        slots = []
        after_blocks = []
        for member, (loop, first_token) in enumerate(zip(self._loops, first_tokens, strict=True)):
            [segment] = loop.offer.segments
            slots.append(
                loop.table.slots(loop.block_start + self._columns[self._members == member])
            )
            positions = np.arange(loop.block_end, segment.end)
            rows = greedy_rows(positions - loop.traits.shift - segment.start + first_token)
            after_blocks.append(rows._replace(keep_slots=loop.table.slots(positions)))
        return join_rows([in_blocks._replace(keep_slots=np.concatenate(slots)), *after_blocks])
