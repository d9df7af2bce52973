"""Runs steps on the model: it launches the layers, then the head, and then collects the results.

A step's rows come in one or more *waves*. Each has its own pass through the head.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from demask_shard.models.model import Cache, Model
from demask_shard.running.packing import HostInputs
from demask_shard.running.staging import to_device
from demask_shard.running.transfers import Transfers
from demask_shard.sampling.needs import ControlColumns, GroupedRows, group_by_need
from demask_shard.sampling.sampler import DeviceRows, Sampler
from demask_shard.step.controls import Adjustments, Controls
from demask_shard.step.rows import HeadInputs, HostRows, Rows, Summaries
from demask_shard.step.segments import StepInputs


class Runner:
    """The runner for CPUs.

    There is no second processor to hand a step to, so `collect` computes it.
    """

    # These hold what has been launched.
    _inputs: HostInputs
    _waves: list[GroupedRows]

    def __init__(self, model: Model, cache: Cache) -> None:
        self.model = model
        self.cache = cache
        # In the last step collected: routed experts with at least one token, per layer that has
        # experts.
        self.experts_touched = 0.0
        self.transfers = Transfers(cache.kv, model.backend)
        self._device = model.backend.device
        self._sampler = Sampler(model.tables, cache.kept, model.backend)

    def lane_length(self, tokens: int) -> int:
        """How long the lanes of a step should be, if the fullest has that many tokens."""
        return tokens

    def launch_layers(self, inputs: HostInputs) -> None:
        self._inputs = inputs

    def launch_head(self, waves: Sequence[HeadInputs]) -> None:
        """Every wave has at least one row."""
        vocab_size, ranks = len(self.model.tables.token_ids), self.model.backend.group.size
        fused_head = self._sampler.has_fused_head
        self._waves = [group_by_need(wave, vocab_size, ranks, fused_head) for wave in waves]

    def collect(self, meanwhile: Callable[[], None] = lambda: None) -> Iterator[Summaries]:
        """Yields each wave's summaries.

        If there is a GPU to wait for, it calls `meanwhile` again and again.
        """
        states = self._run_layers(self._inputs)
        self._count_experts(self.model.expert_load)
        for wave in self._waves:
            yield wave.in_row_order(self._run_head(states, wave).numpy())

    def run(
        self, inputs: HostInputs, rows: HostRows, controls: Sequence[Controls] = ()
    ) -> list[Summaries]:
        self.launch_layers(inputs)
        self.launch_head([HeadInputs(rows, bitmasks={}, controls=controls)])
        return list(self.collect())

    @torch.inference_mode()
    def _run_layers(self, inputs: HostInputs) -> Tensor:
        return self.model.forward(StepInputs._make(to_device(inputs, self._device)), self.cache)

    @torch.inference_mode()
    def _run_head(self, states: Tensor, wave: GroupedRows) -> Tensor:
        rows: Rows[Tensor] = Rows._make(to_device(wave.rows, self._device))
        bitmasks = controls = None
        if wave.bitmasks is not None:
            [bitmasks] = to_device([wave.bitmasks], self._device)
        if wave.controls is not None:
            columns = [wave.controls.cut_offs, wave.controls.spans, *wave.controls.adjustments]
            cut_offs, spans, *adjustments = to_device(columns, self._device)
            controls = ControlColumns(cut_offs, spans, Adjustments(*adjustments))
        return self._sampler.summarize(states, DeviceRows(rows, bitmasks, controls), wave.chunks)

    def _count_experts(self, expert_load: Tensor) -> None:
        layers = self.model.expert_layers
        if layers:
            routed = len(layers[0].routing_rule.held)
            touched = int(np.count_nonzero(expert_load.numpy()[:, :routed]))
            self.experts_touched = touched / len(layers)


class PendingCopy(NamedTuple):
    summaries: Summaries  # in pinned memory
    done: torch.cuda.Event


class CudaRunner(Runner):
    """Launching only queues work on the GPU, so the host is free until it collects."""

    def __init__(self, model: Model, cache: Cache) -> None:
        super().__init__(model, cache)
        self._expert_load = torch.empty_like(model.expert_load, device="cpu", pin_memory=True)
        self._layers_done = torch.cuda.Event()

    def launch_layers(self, inputs: HostInputs) -> None:
        self._states = self._run_layers(inputs)
        self._expert_load.copy_(self.model.expert_load, non_blocking=True)
        self._layers_done.record()

    def launch_head(self, waves: Sequence[HeadInputs]) -> None:
        super().launch_head(waves)
        self._copies = [_copy_to_host(self._run_head(self._states, wave)) for wave in self._waves]
        del self._states

    def collect(self, meanwhile: Callable[[], None] = lambda: None) -> Iterator[Summaries]:
        """This is the only place where the engine waits for the GPU."""
        while not self._layers_done.query():
            meanwhile()
        self._count_experts(self._expert_load)
        # The head is too short for other work, which could end after it and leave the GPU idle.
        for wave, copy in zip(self._waves, self._copies, strict=True):
            copy.done.synchronize()
            yield wave.in_row_order(copy.summaries)


def _copy_to_host(summaries: Tensor) -> PendingCopy:
    pinned = torch.empty(summaries.shape, dtype=summaries.dtype, device="cpu", pin_memory=True)
    pinned.copy_(summaries, non_blocking=True)
    return PendingCopy(pinned.numpy(), torch.cuda.current_stream().record_event())
