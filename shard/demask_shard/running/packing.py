"""Packs the segments of one step into the columns that the model takes."""

from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from demask_shard.step.segments import GEOMETRY_WIDTH, NO_BLEND, Segment, StepInputs

HostInputs = StepInputs[NDArray[Any]]


def pack(segments: Sequence[Segment]) -> HostInputs:
    """Writes one record per segment and leaves single tokens to the device.

    The reason is that the GPU waits for this.
    """
    token_ids = np.concatenate([segment.token_ids for segment in segments])
    blend = np.full(len(token_ids), NO_BLEND, np.float32)
    smoothing = np.zeros(len(token_ids), np.float32)
    geometry: list[int] = []
    pages = array("i")

    first_token = 0
    for segment in segments:
        length = len(segment.token_ids)
        geometry += (first_token, length, segment.start, len(pages), segment.kind)
        geometry += segment.visibility
        pages += segment.pages()
        if segment.blend is not None:
            blend[first_token : first_token + length] = segment.blend
        if segment.smoothing is not None:
            smoothing[first_token : first_token + length] = segment.smoothing
        first_token += length

    records = np.frombuffer(array("i", geometry), np.int32).reshape(-1, GEOMETRY_WIDTH)
    return StepInputs(token_ids, blend, smoothing, records, np.frombuffer(pages, np.int32))
