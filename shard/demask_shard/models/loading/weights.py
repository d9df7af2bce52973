"""Loading is a list of (destination, stored tensor) pairs, so it can be repeated in place."""

import logging
import time
from collections.abc import Sequence
from typing import NamedTuple

from demask_shard.kernels.weights import Weight
from demask_shard.models.loading.layout import Stored
from demask_shard.models.loading.sources import WeightSource

log = logging.getLogger(__name__)

PROGRESS_SECONDS = 2.0


class WeightCopy(NamedTuple):
    destination: Weight  # a view of the model's own memory
    stored: Stored


def stacked(destination: Weight, *parts: Stored) -> list[WeightCopy]:
    """Fills a weight with stored tensors, one after another along its first axis."""
    copies = []
    first_row = 0
    for stored in parts:
        end_row = first_row + stored.shape[0]
        copies.append(WeightCopy(destination.select(slice(first_row, end_row)), stored))
        first_row = end_row
    return copies


def load_weights(copies: Sequence[WeightCopy], source: WeightSource) -> None:
    """Reads one tensor at a time, so that a card need never hold more than one beside the model."""
    reported = time.monotonic()
    for number, (destination, stored) in enumerate(copies, start=1):
        destination.write(source.read(stored))
        if number == len(copies) or time.monotonic() - reported > PROGRESS_SECONDS:
            log.info("loading weights: tensor %d of %d", number, len(copies))
            reported = time.monotonic()


def bytes_held(copies: Sequence[WeightCopy]) -> int:
    return sum(
        tensor.nbytes for copy in copies for tensor in copy.destination if tensor is not None
    )
