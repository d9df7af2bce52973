"""Loading is a list of (destination, stored tensor) pairs, so it can be repeated in place."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from demask_shard.kernels.weights import Weight, WeightFormat
from demask_shard.models.loading.chunks import Chunk, Contents
from demask_shard.models.loading.layout import Stored
from demask_shard.models.loading.read_ahead import read_chunks
from demask_shard.models.loading.scales import expand
from demask_shard.models.loading.sources import RandomSource, WeightSource
from demask_shard.parallel.group import ALONE, Group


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


def load_weights(
    copies: Sequence[WeightCopy], source: WeightSource, group: Group = ALONE, hashes: bool = True
) -> str:
    """Returns the whole source's digest, if it `hashes`. The group's ranks must call this together.

    It writes one tensor at a time, so that a card need never hold more than one beside the model.
    """
    if isinstance(source, RandomSource):
        for destination, stored in copies:
            destination.write(source.read(stored))
        return source.recipe

    chunks = source.chunks()
    copies_by_chunk = _cut_at_chunks(copies, chunks)

    def write(chunk: Chunk, contents: Contents) -> None:
        for copy in copies_by_chunk[chunk]:
            _write_copy(copy, chunk, contents)

    device = copies[0].destination.values.device
    return read_chunks(
        chunks, wanted=copies_by_chunk, use=write, group=group, device=device, hashes=hashes
    )


def _write_copy(copy: WeightCopy, chunk: Chunk, contents: Contents) -> None:
    """The copy must lie within the chunk."""
    destination, stored = copy
    rows = chunk.rows_of(stored)
    columns = stored.slices[-1]
    assert isinstance(columns, slice)
    values = contents.values[rows, columns]
    if chunk.scales is None or contents.scales is None:
        destination.write(values.view(stored.shape))
        return

    scales = contents.scales[rows]
    tile_columns = chunk.scales.tile_columns
    if destination.format is WeightFormat.FP8_ROWS and tile_columns is None:
        destination.write_scaled(values, scales[:, 0])
        return
    # The values travel to a GPU as 8 bits, and it expands them faster than the host would.
    device = destination.values.device
    matrix = expand(values.to(device), scales.to(device), tile_columns, columns.start)
    destination.write(matrix.view(stored.shape))


def _cut_at_chunks(
    copies: Sequence[WeightCopy], chunks: list[Chunk]
) -> dict[Chunk, list[WeightCopy]]:
    """Cuts the copies into ones that each read from a single chunk."""
    chunks_by_name = defaultdict(list)
    for chunk in sorted(chunks, key=lambda chunk: chunk.rows.start):
        chunks_by_name[chunk.name].append(chunk)

    copies_by_chunk = defaultdict(list)
    for copy in copies:
        rows = copy.stored.rows
        candidates = chunks_by_name[copy.stored.name]
        first = bisect_right(candidates, rows.start, key=lambda chunk: chunk.rows.stop)
        end = bisect_left(candidates, rows.stop, key=lambda chunk: chunk.rows.start)
        if end - first == 1:
            copies_by_chunk[candidates[first]].append(copy)
            continue
        for chunk in candidates[first:end]:
            part = slice(max(0, chunk.rows.start - rows.start), chunk.rows.stop - rows.start)
            copies_by_chunk[chunk].append(
                WeightCopy(copy.destination.select(part), copy.stored[part])
            )
    return dict(copies_by_chunk)


def bytes_held(copies: Sequence[WeightCopy]) -> int:
    return sum(copy.destination.nbytes for copy in copies)
