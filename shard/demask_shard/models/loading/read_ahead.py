"""One pass over a checkpoint's files, in their order, by several threads that also hash them.

No weight is needed twice, so a checkpoint may be larger than the host's memory. A shard's ranks
make the pass in step: the first to ask for a page fetches it, and the rest find it in the cache.
"""

import logging
import time
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from datetime import timedelta

import torch
from torch import Tensor

from demask_shard.models.loading.chunks import HASH_BYTES, Chunk, Contents, hash_chunk
from demask_shard.parallel.group import ALONE, Group

log = logging.getLogger(__name__)

SPAN_BYTES = 8 << 20
STREAMS = 16  # A network volume reaches its speed only with many requests in flight.
SPANS_AHEAD = 2 * STREAMS  # Each has a buffer.
SPANS_PER_BARRIER = 128  # This bounds how far one rank gets ahead of another.
PROGRESS_SECONDS = 5.0
SLOW_READ_SECONDS = 30.0  # A volume that hangs cannot be told from a slow one, so it is only named.
CPU = torch.device("cpu")

Span = list[Chunk]  # neighbours in a file, which one read fetches
CheckSpan = Callable[[Span, Tensor, list[Contents]], None]  # The tensor holds all its bytes.


def read_chunks(
    chunks: Collection[Chunk],
    wanted: Collection[Chunk] = (),
    use: Callable[[Chunk, Contents], None] = lambda chunk, contents: None,
    group: Group = ALONE,
    device: torch.device = CPU,
    hashes: bool = True,
    check: CheckSpan | None = None,
) -> str:
    """Returns the digest of all chunks. The group's ranks must call this together.

    Each wanted chunk is passed to `use`, with contents that are valid only during that call.
    `device` is where the group's collectives run. Both happen on the calling thread alone.
    Without `hashes`, only the wanted chunks are read and the digest means nothing. `check` sees
    what is read, on any thread.
    """
    spans = _plan_spans(chunks)
    largest = max(map(_bytes_of, spans), default=0)
    is_pinned = device.type == "cuda"  # A GPU copies from pinned memory several times as fast.
    buffers = [
        torch.empty(largest, dtype=torch.uint8, pin_memory=is_pinned) for _ in spans[:SPANS_AHEAD]
    ]
    progress = Progress(_bytes_of(chunks))
    reads: dict[int, Future[tuple[list[Contents], int]]] = {}
    threads = ThreadPoolExecutor(STREAMS, thread_name_prefix="read-ahead")

    def start_reading(number: int) -> None:
        if number >= len(spans):
            return
        # The ranks of a host take turns, so that each host hashes all of its own files.
        should_hash = hashes and number % group.ranks_per_node == group.local_rank
        if should_hash or any(chunk in wanted for chunk in spans[number]):
            buffer = buffers[number % SPANS_AHEAD]
            reads[number] = threads.submit(_read_span, spans[number], buffer, should_hash, check)

    hash_sum = 0
    try:
        for number in range(SPANS_AHEAD):
            start_reading(number)
        for number, span in enumerate(spans):
            if number in reads:
                read = reads.pop(number)
                while wait([read], SLOW_READ_SECONDS).not_done:
                    log.warning("still waiting for %s", span[0].saved.file.path)
                span_contents, span_hash = read.result()
                hash_sum += span_hash
                for chunk, contents in zip(span, span_contents, strict=True):
                    if chunk in wanted:
                        use(chunk, contents)
            start_reading(number + SPANS_AHEAD)  # It takes over this span's buffer.
            if number % SPANS_PER_BARRIER == 0:
                group.barrier(device)
            progress.advance(_bytes_of(span))
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
    return _add_up(hash_sum, group, device)


def _plan_spans(chunks: Iterable[Chunk]) -> list[Span]:
    spans: list[Span] = []
    for chunk in sorted(chunks, key=lambda chunk: (chunk.saved.file.path, chunk.offset)):
        if spans and _extends(spans[-1], chunk):
            spans[-1].append(chunk)
        else:
            spans.append([chunk])
    return spans


def _extends(span: Span, chunk: Chunk) -> bool:
    last = span[-1]
    return (
        chunk.saved.file is last.saved.file
        and chunk.offset == last.offset + last.nbytes
        and chunk.saved.dtype == last.saved.dtype  # This keeps all values aligned in the buffer.
        and chunk.offset + chunk.nbytes - span[0].offset <= SPAN_BYTES
    )


def _bytes_of(chunks: Iterable[Chunk]) -> int:
    return sum(chunk.nbytes for chunk in chunks)


def _read_span(
    span: Span, buffer: Tensor, should_hash: bool, check: CheckSpan | None
) -> tuple[list[Contents], int]:
    """Returns each chunk's contents, and the sum of their hashes or else 0."""
    filled = buffer[: _bytes_of(span)]
    span[0].saved.file.read_into(filled, span[0].offset)
    data = filled.numpy()
    contents = []
    for chunk in span:
        # Scales lie elsewhere in the files. Reading them here keeps only those of the spans ahead
        # in memory, and their small reads overlap with the other threads'.
        scales = chunk.scales.read(chunk.rows) if chunk.scales else None
        start = chunk.offset - span[0].offset
        contents.append(Contents(data[start : start + chunk.nbytes], chunk.saved, scales))
    if check:
        check(span, filled, contents)
    return contents, sum(map(hash_chunk, span, contents)) if should_hash else 0


def _add_up(hash_sum: int, group: Group, device: torch.device) -> str:
    """Adds the sums of this host's ranks, which travel as one integer per byte."""
    modulus = 1 << 8 * HASH_BYTES
    own = torch.tensor(list((hash_sum % modulus).to_bytes(HASH_BYTES)), device=device)
    first = group.rank - group.local_rank
    on_host = group.all_gather(own).T[first : first + group.ranks_per_node]
    total = sum(int.from_bytes(bytes(sent)) for sent in on_host.tolist())
    digest = (total % modulus).to_bytes(HASH_BYTES).hex()
    group.require_same(digest, "their weights", device)
    return digest


class Progress:
    """Logs a line now and then, and one at the end."""

    def __init__(self, total_bytes: int) -> None:
        self._total = total_bytes
        self._done = 0
        self._started = self._reported = time.perf_counter()

    def advance(self, nbytes: int) -> None:
        self._done += nbytes
        now = time.perf_counter()
        if self._done < self._total and now - self._reported < PROGRESS_SECONDS:
            return
        self._reported = now
        speed = self._done / (now - self._started)
        log.info(
            "reading weights: %.2f of %.2f GiB at %.0f MiB/s, %s left",
            self._done / 2**30,
            self._total / 2**30,
            speed / 2**20,
            timedelta(seconds=round((self._total - self._done) / speed)),
        )
