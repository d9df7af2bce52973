"""Runs steps on the model: first the layers, then the head, and then it collects the result."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from demask_shard.models.transformer import Cache, Transformer
from demask_shard.running.packing import HostInputs
from demask_shard.running.staging import to_device
from demask_shard.sampling.needs import GroupedRows, group_by_need
from demask_shard.sampling.sampler import Sampler
from demask_shard.step.rows import HostRows, Rows, Summaries
from demask_shard.step.segments import StepInputs


class StepResult(NamedTuple):
    summaries: Summaries  # in the order of the rows
    experts_touched: float  # routed experts with at least one token, per layer that has experts


class Runner:
    """The runner for CPUs. There is no second processor to hand a step to, so `collect` computes it."""

    def __init__(self, model: Transformer, cache: Cache) -> None:
        self.model = model
        self.cache = cache
        self._device = model.backend.device
        self._sampler = Sampler(model.tables, cache.kept, model.backend)

    def launch_layers(self, inputs: HostInputs) -> None:
        self._inputs = inputs

    def launch_head(self, rows: HostRows) -> None:
        """Every step has at least one row."""
        self._grouped = group_by_need(rows, len(self.model.tables.token_ids))

    @torch.inference_mode()
    def collect(self, meanwhile: Callable[[], None] = lambda: None) -> StepResult:
        """Returns the step's result. If there is a GPU to wait for, it calls `meanwhile` again and again."""
        summaries = self._run_head(self._run_layers(self._inputs), self._grouped)
        return StepResult(self._in_row_order(summaries.numpy()), self._experts_touched(self.model.expert_load))

    def run(self, inputs: HostInputs, rows: HostRows) -> StepResult:
        self.launch_layers(inputs)
        self.launch_head(rows)
        return self.collect()

    def _run_layers(self, inputs: HostInputs) -> Tensor:
        return self.model.forward(StepInputs._make(to_device(inputs, self._device)), self.cache)

    def _run_head(self, states: Tensor, grouped: GroupedRows) -> Tensor:
        rows: Rows[Tensor] = Rows._make(to_device(grouped.rows, self._device))
        summaries = [self._sampler.summarize(states, rows, chunk) for chunk in grouped.chunks]
        return summaries[0] if len(summaries) == 1 else torch.cat(summaries)

    def _in_row_order(self, summaries: Summaries) -> Summaries:
        places = self._grouped.places
        return summaries if places is None else summaries.take(places, axis=0)

    def _experts_touched(self, expert_load: Tensor) -> float:
        layers = self.model.expert_layers
        if not layers:
            return 0.0
        routed = len(layers[0].rule.held)
        return int(np.count_nonzero(expert_load.numpy()[:, :routed])) / len(layers)


class CudaRunner(Runner):
    """Launching only queues work on the GPU, so the host is free until it collects."""

    def __init__(self, model: Transformer, cache: Cache) -> None:
        super().__init__(model, cache)
        self._expert_load = torch.empty_like(model.expert_load, device="cpu", pin_memory=True)
        self._layers_done = torch.cuda.Event()
        self._head_done = torch.cuda.Event()

    @torch.inference_mode()
    def launch_layers(self, inputs: HostInputs) -> None:
        self._states = self._run_layers(inputs)
        self._expert_load.copy_(self.model.expert_load, non_blocking=True)
        self._layers_done.record()

    @torch.inference_mode()
    def launch_head(self, rows: HostRows) -> None:
        super().launch_head(rows)
        summaries = self._run_head(self._states, self._grouped)
        del self._states
        pinned = torch.empty_like(summaries, device="cpu", pin_memory=True)
        self._summaries = pinned.copy_(summaries, non_blocking=True).numpy()
        self._head_done.record()

    def collect(self, meanwhile: Callable[[], None] = lambda: None) -> StepResult:
        """This is the only place where the engine waits for the GPU."""
        while not self._layers_done.query():
            meanwhile()
        experts_touched = self._experts_touched(self._expert_load)
        # The head is too short for other work, which could end after it and leave the GPU idle.
        self._head_done.synchronize()
        return StepResult(self._in_row_order(self._summaries), experts_touched)
