"""From pages to the runs of memory that a transfer copies."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from demask.v1.shard_pb2 import RemoteMemory


class Ranges(NamedTuple):
    addresses: NDArray[np.uint64]
    sizes: NDArray[np.uint64]  # bytes
    gpu: int | None  # None for the host's memory


class Pages(NamedTuple):
    """The same pages of several arrays. Each of the memory's addresses begins one array."""

    memory: RemoteMemory
    numbers: Sequence[int]


def paired_ranges(theirs: Pages, ours: Pages, page_bytes: Sequence[int]) -> tuple[Ranges, Ranges]:
    """Pages that follow each other on both sides become one range, which is much quicker to move.

    `page_bytes` has an entry for each array.
    """
    both = np.array([theirs.numbers, ours.numbers], np.int64)  # [2, pages]
    breaks = (np.diff(both) != 1).any(axis=0)
    starts = np.flatnonzero(np.concatenate([[True], breaks]))
    lengths = np.diff(starts, append=both.shape[1])
    sizes = np.array(page_bytes, np.uint64)[:, None]  # [arrays, 1]

    def ranges(memory: RemoteMemory, numbers: NDArray[np.int64]) -> Ranges:
        bases = np.array(memory.addresses, np.uint64)[:, None]
        addresses = bases + sizes * numbers[starts].astype(np.uint64)
        gpu = memory.gpu if memory.HasField("gpu") else None
        return Ranges(addresses.ravel(), (sizes * lengths.astype(np.uint64)).ravel(), gpu)

    return ranges(theirs.memory, both[0]), ranges(ours.memory, both[1])
