"""Replays CUDA graphs in place of launching a step's hundreds of kernels one by one."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from demask_shard.engine.limits import Limits
from demask_shard.engine.pages import pages_for
from demask_shard.engine.plan import Plan
from demask_shard.engine.runner import Runner
from demask_shard.engine.staging import Column, StagedColumns
from demask_shard.kernels.batch import NO_MIX, NO_SLOT, SUMMARY_WIDTH, RowBatch, TokenBatch
from demask_shard.models.transformer import Cache, Transformer

BIASES_PER_ROW = 32  # room in a graph, on average; a step that needs more runs without one


class Graph(NamedTuple):
    size: int  # tokens or rows
    inputs: StagedColumns
    graph: torch.cuda.CUDAGraph

    def run(self, batch: TokenBatch | RowBatch) -> None:
        self.inputs.upload(batch)
        self.graph.replay()


def graph_sizes(largest: int) -> list[int]:
    """32, 64, 96, 128, 192, 256, 384, 512, then every 256 to 2,048 and every 512 from there."""
    sizes = [32, 64, 96, 128, 192, 256, 384, *range(512, 2048, 256), *range(2048, largest, 512)]
    return [*(size for size in sizes if size < largest), largest]


class GraphRunner(Runner):
    """Pads a step to the next captured size. Any mix of prefill and decoding fits, since tiles are only data.

    The layers and the head have graphs of their own, as the share of tokens that need a prediction varies widely.
    """

    @torch.inference_mode()
    def __init__(self, model: Transformer, cache: Cache, limits: Limits) -> None:
        super().__init__(model, cache)
        self._limits = limits
        self._pool = torch.cuda.graph_pool_handle()
        self._states = torch.zeros(
            limits.token_budget, model.config.hidden_size, dtype=model.dtype, device=model.device
        )
        self._summaries = torch.zeros(limits.token_budget, SUMMARY_WIDTH, device=model.device)
        sizes = graph_sizes(limits.token_budget)[::-1]  # the smaller reuse the memory of the larger
        self._bodies = [self._capture_body(size) for size in sizes][::-1]
        self._heads = {
            keeps: [self._capture_head(size, keeps) for size in sizes][::-1]
            for keeps in {False, cache.kept is not None}
        }

    def _launch(self, plan: Plan) -> Tensor:
        tokens, rows = len(plan.tokens.token_ids), len(plan.rows.tokens)
        if tokens > self._limits.token_budget or len(plan.rows.biases) > rows * BIASES_PER_ROW:
            return super()._launch(plan)
        next(body for body in self._bodies if body.size >= tokens).run(plan.tokens)
        if rows:
            next(head for head in self._heads[plan.keeps] if head.size >= rows).run(plan.rows)
        else:
            torch.cuda.current_stream().synchronize()  # an empty result would not wait for the step
        return self._summaries[:rows]

    def _capture_body(self, size: int) -> Graph:
        segments = min(size, self._limits.max_running)
        columns = {
            "token_ids": Column((size,)),
            "positions": Column((size,)),
            "slots": Column((size,), NO_SLOT),
            "horizons": Column((size,)),
            "mix": Column((size,), NO_MIX, torch.float32),
            "smoothing": Column((size,), 0, torch.float32),
            "tiles": Column((size // self.model.tile_tokens + segments, 3)),
            "pages": Column((segments * pages_for(self._limits.context_length),)),
        }
        inputs = StagedColumns([columns[name] for name in TokenBatch._fields], self.model.device)
        batch = TokenBatch._make(inputs.tensors)
        return Graph(size, inputs, self._capture(lambda: self.model.forward(batch, self.cache), self._states[:size]))

    def _capture_head(self, size: int, keeps: bool) -> Graph:
        columns = {
            "tokens": Column((size,)),
            "temperatures": Column((size,), 0, torch.float32),
            "noise_keys": Column((size, 2)),
            "keep_slots": Column((size,), NO_SLOT),
            "bias_spans": Column((size, 2)),
            "biases": Column((size * BIASES_PER_ROW, 2), 0, torch.float32),
        }
        inputs = StagedColumns([columns[name] for name in RowBatch._fields], self.model.device)
        rows, kept = RowBatch._make(inputs.tensors), self.cache.kept if keeps else None
        graph = self._capture(lambda: self.model.predict(self._states, rows, kept), self._summaries[:size])
        return Graph(size, inputs, graph)

    def _capture(self, compute: Callable[[], Tensor], output: Tensor) -> torch.cuda.CUDAGraph:
        compute()  # compiles the kernels, which a capture cannot do
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
            output.copy_(compute())
        return graph
