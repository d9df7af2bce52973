"""Runs one planned step on the model."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from demask_shard.decoding.predictions import Summaries
from demask_shard.engine.plan import Plan
from demask_shard.engine.staging import to_device
from demask_shard.kernels.batch import SUMMARY_WIDTH, RowBatch, TokenBatch
from demask_shard.models.transformer import Cache, Transformer
from demask_shard.models.weights import Moe


class StepResult(NamedTuple):
    experts_touched: float  # routed experts with at least one token, per layer that has experts
    arrivals: Iterable[Summaries]  # of ever more of the rows, from the first


class Runner:
    """For the CPU, which has no second processor to hand the step to: it computes when the result is asked for."""

    def __init__(self, model: Transformer, cache: Cache) -> None:
        self.model, self.cache = model, cache
        self._moes = [layer.mlp for layer in model.weights.layers if isinstance(layer.mlp, Moe)]

    def start(self, plan: Plan) -> None:
        self._plan = plan

    @property
    def busy(self) -> bool:
        """Whether the device is still on the step's layers, so that the host has time for other things."""
        return False

    @torch.inference_mode()
    def finish(self) -> StepResult:
        pieces = list(self._predict(self._forward(self._plan), self._plan))
        return StepResult(self._experts_touched(self.model.expert_load), [torch.cat(pieces).numpy()] if pieces else [])

    def run(self, plan: Plan) -> None:
        """A whole step, for its effect on the cache."""
        self.start(plan)
        list(self.finish().arrivals)

    def _forward(self, plan: Plan) -> Tensor:
        return self.model.forward(TokenBatch._make(to_device(plan.tokens, self.model.device)), self.cache)

    def _predict(self, states: Tensor, plan: Plan) -> Iterator[Tensor]:
        if len(plan.rows.tokens):
            rows: RowBatch = RowBatch._make(to_device(plan.rows, self.model.device))
            yield from self.model.predict(states, rows, plan.greedy, self.cache.kept if plan.keeps else None)

    def _experts_touched(self, load: Tensor) -> float:
        if not self._moes:
            return 0.0
        return int(np.count_nonzero(load.numpy()[:, : len(self._moes[0].rule.held)])) / len(self._moes)


class CudaRunner(Runner):
    """Queues the whole step at its start. Rules then run on the head's first pieces while the GPU computes the rest."""

    def __init__(self, model: Transformer, cache: Cache) -> None:
        super().__init__(model, cache)
        self._load = torch.empty_like(model.expert_load, device="cpu", pin_memory=True)
        self._layers_done = torch.cuda.Event()

    @torch.inference_mode()
    def start(self, plan: Plan) -> None:
        states = self._forward(plan)
        self._load.copy_(self.model.expert_load, non_blocking=True)
        self._layers_done.record()

        self._summaries = torch.empty(len(plan.rows.tokens), SUMMARY_WIDTH, pin_memory=True)
        self._pieces: list[tuple[int, torch.cuda.Event]] = []  # how many rows are there after each event
        end = 0
        for piece in self._predict(states, plan):
            self._summaries[end : (end := end + len(piece))].copy_(piece, non_blocking=True)
            self._pieces.append((end, torch.cuda.current_stream().record_event()))

    @property
    def busy(self) -> bool:
        return not self._layers_done.query()

    def finish(self) -> StepResult:
        self._layers_done.synchronize()
        return StepResult(self._experts_touched(self._load), self._arrivals())

    def _arrivals(self) -> Iterator[Summaries]:
        summaries = self._summaries.numpy()
        for end, copied in self._pieces:
            copied.synchronize()
            yield summaries[:end]
