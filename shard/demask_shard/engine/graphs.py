"""Replays a CUDA graph in place of launching the layers' hundreds of kernels one by one."""

from bisect import bisect_left

import torch
from torch import Tensor

from demask_shard.engine.limits import Limits
from demask_shard.engine.pages import pages_for
from demask_shard.engine.plan import Plan
from demask_shard.engine.runner import CudaRunner
from demask_shard.engine.staging import Column, StagedColumns
from demask_shard.kernels.batch import NO_MIX, NO_SLOT, TokenBatch, TokenColumns
from demask_shard.models.transformer import Cache, Transformer

PAGES_PER_TOKEN = 4  # page numbers that a graph uploads itself: for blocks of 32, enough for contexts of 4,096


def graph_sizes(largest: int) -> list[int]:
    """Every 32 to 128, every 64 to 512, every 128 to 1,536, every 256 to 3,072, and every 512 from there."""
    runs = [(32, 128, 32), (128, 512, 64), (512, 1536, 128), (1536, 3072, 256), (3072, largest, 512)]
    return [*(size for run in runs for size in range(*run) if size < largest), largest]


class GraphRunner(CudaRunner):
    """Pads a step to the next captured size. Any mix of prefill and decoding fits, since tiles are only data.

    The head needs no graph: its few kernels are queued while the layers run, and for exactly the rows that there are.
    """

    @torch.inference_mode()
    def __init__(self, model: Transformer, cache: Cache, limits: Limits) -> None:
        super().__init__(model, cache)
        self._limits = limits
        self._pool = torch.cuda.graph_pool_handle()
        self._states = model.weights.embedding.new_zeros(limits.token_budget, model.config.hidden_size)
        self._sizes = graph_sizes(limits.token_budget)
        # The smaller reuse the memory of the larger.
        self._graphs = {size: self._capture(size) for size in reversed(self._sizes)}

    def _forward(self, plan: Plan) -> Tensor:
        tokens = len(plan.tokens.token_ids)
        if tokens > self._limits.token_budget:
            return super()._forward(plan)
        inputs, graph = self._graphs[self._sizes[bisect_left(self._sizes, tokens)]]
        inputs.fill(plan.tokens)
        graph.replay()
        return self._states

    def _capture(self, size: int) -> tuple[StagedColumns, torch.cuda.CUDAGraph]:
        segments = min(size, self._limits.max_running)
        columns = TokenColumns(
            token_ids=Column((size,)),
            positions=Column((size,)),
            slots=Column((size,), padding=NO_SLOT),
            horizons=Column((size,)),
            mix=Column((size,), torch.float32, NO_MIX),
            smoothing=Column((size,), torch.float32),
            tiles=Column((size // self.model.tile_tokens + segments, 3)),
            pages=Column((segments * pages_for(self._limits.context_length),)),
        )
        inputs = StagedColumns(columns, self.model.device, usual=size * PAGES_PER_TOKEN)
        inputs.clear()
        inputs.send()
        batch: TokenBatch = TokenBatch._make(inputs.tensors)
        self.model.forward(batch, self.cache)  # compiles the kernels, which a capture cannot do
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
            inputs.send()
            self._states[:size].copy_(self.model.forward(batch, self.cache))
        return inputs, graph
