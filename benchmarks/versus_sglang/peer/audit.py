"""Counts what SGLang does in a warm-up run.

It adds no kernel to SGLang's graphs, and no work to its timed runs.
"""

import json
from collections import defaultdict
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from sglang.srt.layers.moe.topk import TopK
from torch import Tensor, nn


@dataclass
class Audit:
    steps: int = 0  # summed over blocks
    routed_outside_graphs: bool = False
    # The list holds one count for each layer in each step.
    experts_touched: list[int] = field(default_factory=list)


class Auditor:
    """Lives in the scheduler process."""

    def __init__(self) -> None:
        self._audit: Audit | None = None
        # By a graph's size in tokens, the tensors into which each of its replays writes each
        # layer's choice of experts.
        self._choices: dict[int, list[Tensor]] = defaultdict(list)

    def watch(self, model: nn.Module) -> None:
        for module in model.modules():
            if isinstance(module, TopK):
                module.register_forward_hook(self._after_routing)

    def begin(self) -> None:
        self._audit = Audit()

    def end(self, path: str) -> None:
        assert self._audit
        Path(path).write_text(json.dumps(asdict(self._audit)))
        self._audit = None

    def count_step(self, finished: list[bool], tokens: int) -> None:
        if self._audit is None:
            return
        if all(finished):  # That forward only stored the blocks' KV.
            return
        self._audit.steps += finished.count(False)
        size = min(size for size in self._choices if size >= tokens)
        self._audit.experts_touched += [
            len(experts[:tokens].unique()) for experts in self._choices[size]
        ]

    def _after_routing(self, module: nn.Module, inputs: object, output: Any) -> None:
        """A replayed graph calls no hook."""
        if torch.cuda.is_current_stream_capturing():
            self._choices[len(output.topk_ids)].append(output.topk_ids)
        elif self._audit:
            self._audit.routed_outside_graphs = True
