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
        return max(int(step.inputs.pages.max()) + 1 for step in self.steps) * PAGE_SIZE


class RecordingRunner(Runner):
    """Passes every step on to another runner.

    The records number pages as they first appear, so that a replay needs only a small cache.
    """

    def __init__(self, runner: Runner) -> None:
        super().__init__(runner.model, runner.cache)
        self.steps: list[Step] = []
        self._runner = runner
        self._numbers: dict[int, int] = {}  # by the page's number in the engine

    def lane_length(self, tokens: int) -> int:
        return self._runner.lane_length(tokens)

    def launch_layers(self, inputs: HostInputs) -> None:
        numbers = self._numbers
        pages = [numbers.setdefault(page, len(numbers)) for page in inputs.pages.tolist()]
        self._inputs = deepcopy(inputs)._replace(pages=np.array(pages, np.int32))
        self._kept = None
        if self.cache.kept is not None:
            by_page = self.cache.kept.unflatten(0, (-1, PAGE_SIZE))
            # A page of the sliding layers may lie past the end. Its kept vectors are never read.
            used = [min(page, len(by_page) - 1) for page in numbers]
            self._kept = by_page[used].flatten(0, 1).cpu()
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
