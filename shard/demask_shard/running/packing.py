"""Packs the segments of one step into the columns that the model takes."""

from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from demask_shard.step.segments import GEOMETRY, GEOMETRY_WIDTH, NO_BLEND, Segment, StepInputs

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


def pack_lanes(lanes: Sequence[Sequence[Segment]], lane_length: int) -> HostInputs:
    """Gives each attention group's segments a lane of that many tokens, with padding after them."""
    packed = pack([segment for lane in lanes for segment in lane])
    if len(lanes) == 1:
        return packed
    counts = [sum(len(segment.token_ids) for segment in lane) for lane in lanes]
    places = np.concatenate(
        [number * lane_length + np.arange(count) for number, count in enumerate(counts)]
    )

    def spread(column: NDArray[Any], padding: float) -> NDArray[Any]:
        lanes_of_column = np.full(len(lanes) * lane_length, padding, column.dtype)
        lanes_of_column[places] = column
        return lanes_of_column

    first_tokens = packed.segments[:, GEOMETRY.first_token]
    first_tokens[:] = places[first_tokens]
    return packed._replace(
        token_ids=spread(packed.token_ids, 0),
        blend=spread(packed.blend, NO_BLEND),
        smoothing=spread(packed.smoothing, 0),
    )
