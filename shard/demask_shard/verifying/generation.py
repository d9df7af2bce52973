"""A short generation by the engine, with each step recorded so that a reference can repeat it."""

from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from demask_shard.engine.engine import Engine
from demask_shard.engine.local_front import LocalFront
from demask_shard.running.packing import HostInputs
from demask_shard.running.runner import Runner
from demask_shard.scheduling.messages import Request, Update
from demask_shard.step.pages import PAGE_SIZE
from demask_shard.step.rows import COLUMN, HeadInputs, Summaries
from demask_shard.verifying.differences import Predictions


class Step(NamedTuple):
    inputs: HostInputs
    kept: Tensor | None  # the cache's expected embeddings before the step, if it reads any
    rows: Tensor  # their places among the step's tokens
    predictions: Predictions


@dataclass
class Generation:
    answers: list[Update]  # for each request, its updates joined
    steps: list[Step]
    has_window_pool: bool

    @property
    def slots(self) -> int:
        """How large a cache its steps need."""
        return max(_slots_of(step.inputs) for step in self.steps)


class RecordingRunner(Runner):
    """Passes every step on to another runner."""

    def __init__(self, runner: Runner) -> None:
        super().__init__(runner.model, runner.cache)
        self.steps: list[Step] = []
        self._runner = runner

    def launch_layers(self, inputs: HostInputs) -> None:
        self._inputs = deepcopy(inputs)
        self._kept = None
        if self.cache.kept is not None:
            self._kept = self.cache.kept[: _slots_of(inputs)].to("cpu", copy=True)
        self._runner.launch_layers(inputs)

    def launch_head(self, waves: Sequence[HeadInputs]) -> None:
        self._rows = [int(row) for wave in waves for row in wave.rows.tokens]
        self._runner.launch_head(waves)

    def collect(self, meanwhile: Callable[[], None] = lambda: None) -> Iterator[Summaries]:
        waves = list(self._runner.collect(meanwhile))
        columns = [COLUMN.greedy_id, COLUMN.greedy_logit, COLUMN.log_norm]
        summaries = np.concatenate(
            [np.empty((0, 3), np.float32), *(each[:, columns] for each in waves)]
        )
        token_ids, logits, log_norms = torch.from_numpy(summaries).T
        predictions = Predictions(token_ids.long(), logits - log_norms)
        rows = torch.tensor(self._rows, dtype=torch.long)
        self.steps.append(Step(self._inputs, self._kept, rows, predictions))
        yield from waves


def generate(engine: Engine, requests: Sequence[Request]) -> Generation:
    """The requests' keys must be their indexes."""
    recorder = engine.runner = RecordingRunner(engine.runner)
    front = LocalFront()
    front.inbox += requests
    while front.inbox or not engine.idle:
        engine.step(front)

    answers = [Update(request.key) for request in requests]
    for update in front.take_updates():
        answer = answers[update.key]
        answer.token_ids += update.token_ids
        answer.logprobs += update.logprobs
        answer.failure = update.failure
    return Generation(answers, recorder.steps, recorder.cache.has_window_pool)


def _slots_of(inputs: HostInputs) -> int:
    return (int(inputs.pages.max()) + 1) * PAGE_SIZE
