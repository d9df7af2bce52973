"""Replays a CUDA graph in place of launching the layers' hundreds of kernels one by one."""

import math
from bisect import bisect_left
from typing import NamedTuple

import torch
from torch import Tensor

from demask_shard.models.model import Cache, Model
from demask_shard.running.packing import HostInputs
from demask_shard.running.runner import CudaRunner
from demask_shard.running.staging import ALIGNMENT, Column, StagedColumns
from demask_shard.step.pages import pages_for
from demask_shard.step.segments import GEOMETRY_WIDTH, NO_BLEND, StepInputs

# A graph itself uploads this many page numbers for each token. For blocks of 32, that is enough for
# contexts of 4,096.
PAGES_PER_TOKEN = 4
FEWEST_SENT_PAGES = 128  # The contexts of graphs below 32 tokens are no shorter.
# Each entry is the first size of a range, its end, and the distance between its captured sizes.
SIZE_RANGES = [
    (8, 32, 8),
    (32, 128, 32),
    (128, 512, 64),
    (512, 1536, 128),
    (1536, 3072, 256),
    (3072, 1 << 20, 512),
]


class Graph(NamedTuple):
    inputs: StagedColumns
    captured: torch.cuda.CUDAGraph


def graph_sizes(largest: int) -> list[int]:
    sizes = [
        size
        for first, end, stride in SIZE_RANGES
        for size in range(first, min(end, largest), stride)
    ]
    return [*sizes, largest]


class GraphRunner(CudaRunner):
    """Pads a step to the next captured size.

    Any blend of prefill and decoding fits, since segments are data.

    The head needs no graph: its few kernels are queued while the layers run, for exactly the rows
    that there are.
    """

    def __init__(
        self,
        model: Model,
        cache: Cache,
        *,
        lane_tokens: int,
        most_segments: int,
        context: int,
    ) -> None:
        """A step has one lane for each attention group, of up to `lane_tokens`."""
        super().__init__(model, cache)
        self._lanes = model.backend.split.attention_groups
        self._lane_lengths = graph_sizes(lane_tokens)
        moe = model.config.moe
        # A lane's columns must be aligned, and it must begin a run that shares a pool of experts.
        self._lane_multiple = math.lcm(ALIGNMENT, moe.pool.block_length if moe and moe.pool else 1)
        self._most_tokens = most_tokens = self._lanes * lane_tokens
        self._most_segments = most_segments
        self._pages_per_segment = pages_for(context) * (2 if cache.has_window_pool else 1)
        self._pool = torch.cuda.graph_pool_handle()
        self._output = model.backend.empty(most_tokens, model.config.hidden_size)
        self._sizes = [self._lanes * length for length in self._lane_lengths]
        # The largest is captured first, so that the others reuse its memory.
        self._graphs = {size: self._capture(size) for size in reversed(self._sizes)}

    def lane_length(self, tokens: int) -> int:
        """Padding at a step's end would move the lanes, so they are padded to a captured size."""
        if self._lanes == 1:
            return tokens
        usable = (length for length in self._lane_lengths if length % self._lane_multiple == 0)
        uncaptured = tokens + -tokens % self._lane_multiple
        return next((length for length in usable if length >= tokens), uncaptured)

    def _run_layers(self, inputs: HostInputs) -> Tensor:
        if not self._fits_a_graph(inputs):
            return super()._run_layers(inputs)
        size = self._sizes[bisect_left(self._sizes, len(inputs.token_ids))]
        graph = self._graphs[size]
        graph.inputs.fill(inputs)
        graph.captured.replay()
        return self._output

    def _fits_a_graph(self, inputs: HostInputs) -> bool:
        segments = len(inputs.segments)
        return (
            len(inputs.token_ids) <= self._most_tokens
            and (self._lanes == 1 or len(inputs.token_ids) in self._graphs)
            and segments <= self._most_segments
            and len(inputs.pages) <= segments * self._pages_per_segment
        )

    def _capture(self, size: int) -> Graph:
        segments = min(size, self._most_segments)
        columns = StepInputs(
            token_ids=Column((size,)),
            blend=Column((size,), torch.float32, NO_BLEND),
            smoothing=Column((size,), torch.float32),
            segments=Column((segments, GEOMETRY_WIDTH)),
            pages=Column((segments * self._pages_per_segment,)),
        )
        sent_pages = max(FEWEST_SENT_PAGES, size * PAGES_PER_TOKEN)
        staged = StagedColumns(columns, self._device, always_sent=sent_pages)
        staged.clear()
        staged.send()
        inputs: StepInputs[Tensor] = StepInputs._make(staged.tensors)
        # This compiles the kernels, which a capture cannot do.
        self.model.forward(inputs, self.cache)

        captured = torch.cuda.CUDAGraph()
        with torch.cuda.graph(captured, self._pool, capture_error_mode="thread_local"):
            staged.send()
            self._output[:size].copy_(self.model.forward(inputs, self.cache))
        return Graph(staged, captured)
