"""Runs one planned step on the model."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from demask_shard.engine.plan import Plan
from demask_shard.kernels.batch import SUMMARY_WIDTH, RowBatch, TokenBatch
from demask_shard.models.transformer import Cache, Transformer
from demask_shard.models.weights import Moe


class StepResult(NamedTuple):
    summaries: NDArray[np.float32]  # [rows, SUMMARY_WIDTH]
    experts_touched: float  # routed experts with at least one token, per layer that has experts


class Runner:
    """Launches each operation as it comes."""

    def __init__(self, model: Transformer, cache: Cache) -> None:
        self.model, self.cache = model, cache
        self._moes = [layer.mlp for layer in model.weights.layers if isinstance(layer.mlp, Moe)]

    @torch.inference_mode()
    def run(self, plan: Plan) -> StepResult:
        summaries = self._launch(plan).cpu().numpy()
        if not self._moes:
            return StepResult(summaries, 0.0)
        routed_load = self.model.expert_load.cpu().numpy()[:, : len(self._moes[0].rule.held)]
        return StepResult(summaries, int(np.count_nonzero(routed_load)) / len(self._moes))

    def _launch(self, plan: Plan) -> Tensor:
        device = self.model.device
        states = self.model.forward(TokenBatch._make(column.to(device) for column in plan.tokens), self.cache)
        if not len(plan.rows.tokens):
            return torch.empty(0, SUMMARY_WIDTH)
        rows = RowBatch._make(column.to(device) for column in plan.rows)
        return self.model.predict(states, rows, self.cache.kept if plan.keeps else None)
