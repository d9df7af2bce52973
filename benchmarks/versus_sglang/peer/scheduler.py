"""SGLang's scheduler process, changed to run demask's random weights.

It takes a fixed number of steps per block.
"""

from pathlib import Path
from typing import Any

import torch
from sglang.srt.dllm.algorithm.low_confidence import LowConfidence
from sglang.srt.managers.scheduler import Scheduler, run_scheduler_process
from sglang.srt.model_loader import loader
from torch import Tensor, nn

from benchmarks.versus_sglang.peer.audit import Auditor
from benchmarks.versus_sglang.peer.plan import Plan
from demask_shard.models.loading.checkpoint import Checkpoint
from demask_shard.models.loading.layout import Stored
from demask_shard.models.loading.sources import RandomSource
from demask_shard.models.loading.vocabulary import Vocabulary


def run_scheduler(plan: Plan, *arguments: Any, **keywords: Any) -> None:
    auditor = Auditor()

    def initialize(model: nn.Module) -> None:
        load_random_weights(model, plan.shape)
        auditor.watch(model)

    def step(algorithm: Any, batch: Any, logits: Tensor, states: object) -> list[bool]:
        """Returns, for each block, whether it had no mask left before this step."""
        blocks = batch.input_ids.view(-1, algorithm.block_size)
        masked = blocks == algorithm.mask_id
        unmask_most_confident(blocks, masked, logits, plan.block_length // plan.steps)
        finished = [not any_left for any_left in masked.any(dim=1).tolist()]
        auditor.count_step(finished, blocks.numel())
        return finished

    loader.initialize_dummy_weights = initialize
    LowConfidence.step = step
    # Engine.collective_rpc calls these two methods.
    Scheduler.begin_audit, Scheduler.end_audit = auditor.begin, auditor.end
    run_scheduler_process(*arguments, **keywords)


def load_random_weights(model: Any, shape: Path) -> None:
    """The very values that `--load-format random` gives demask."""
    checkpoint = Checkpoint(str(shape))
    mask_id, _ = Vocabulary(checkpoint).control_ids(None, ())
    source = RandomSource(checkpoint, mask_id, next(model.parameters()).device)
    model.load_weights(
        (name, source.read(Stored.whole(name, *size)))
        for name, size in source.layout.shapes().items()
    )


def unmask_most_confident(blocks: Tensor, masked: Tensor, logits: Tensor, count: int) -> None:
    """Changes `blocks` in place.

    It costs what SGLang's own step does: a softmax and one more pass over the vocabulary.
    """
    confidence, predicted = logits.softmax(dim=-1).max(dim=-1)
    masked_confidence = torch.where(masked, confidence.view_as(blocks), -1)
    chosen = masked_confidence.topk(count, dim=1, sorted=False).indices
    candidates = torch.where(masked, predicted.view_as(blocks), blocks)
    blocks.scatter_(1, chosen, candidates.gather(1, chosen))
