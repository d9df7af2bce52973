"""The operations that models and the sampler are built from.

Each exists as a Triton kernel and as a PyTorch twin.

The twins in `reference` say what each operation means. They are the CPU path and the kernels' test
oracle.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields
from types import ModuleType

import torch
from torch import Tensor

from demask_shard.kernels import reference
from demask_shard.kernels.batch import AttentionWork, TokenBatch
from demask_shard.kernels.experts import ExpertOutputs, Routing, RoutingRule
from demask_shard.kernels.gemma_norms import LayerEndWeights
from demask_shard.kernels.tempering import Tempering
from demask_shard.kernels.weights import Weight
from demask_shard.step.controls import Adjustments
from demask_shard.step.rows import Rows
from demask_shard.step.segments import StepInputs


@dataclass(frozen=True)
class Kernels:
    """One implementation of every operation."""

    place_tokens: Callable[[StepInputs[Tensor]], TokenBatch]
    blend_inputs: Callable[[Tensor, Tensor, Tensor | None, TokenBatch], Tensor]
    add_rms_norm: Callable[[Tensor | ExpertOutputs, Tensor | None, Tensor, float], Tensor]
    norm_before_feed_forwards: Callable[
        [Tensor, Tensor, Tensor, tuple[Tensor, ...], float], tuple[Tensor, ...]
    ]
    norm_after_feed_forwards: Callable[
        [Tensor, Tensor | ExpertOutputs, Tensor, Tensor, LayerEndWeights, float], None
    ]

    linear: Callable[[Tensor, Weight], Tensor]
    linear_float32: Callable[[Tensor, Weight], Tensor]
    gated_linear: Callable[[Tensor, Weight, str], Tensor]

    rotate_and_store: Callable[[Tensor, Tensor | None, float, Tensor, Tensor, TokenBatch], Tensor]
    plan_attention: Callable[[TokenBatch, int, Tensor], AttentionWork]
    attend: Callable[[Tensor, Tensor, TokenBatch, AttentionWork, float], Tensor]

    route: Callable[[Tensor, Tensor, RoutingRule, Tensor, Tensor, Tensor | None], Routing]
    run_experts: Callable[[Tensor, Weight, Weight, Routing, str], ExpertOutputs]
    sum_experts: Callable[[ExpertOutputs], Tensor]

    fuses_head: Callable[[Weight], bool]
    summarize_greedily: Callable[[Tensor, Weight, int, int], Tensor]
    summarize_logits: Callable[[Tensor, Rows[Tensor], int, int], Tensor]
    merge_summaries: Callable[[Tensor], Tensor]
    cap_logits: Callable[[Tensor, float], None]
    probabilities: Callable[[Tensor, Tempering | None, Tensor, torch.dtype], Tensor]
    adjust_logits: Callable[[Tensor, Tensor, Adjustments[Tensor], int], None]
    cut_candidates: Callable[[Tensor, Tensor, Rows[Tensor], Tensor, int], None]
    entropy: Callable[[Tensor, Tempering | None], Tensor]
    expected_embeddings: Callable[[Tensor, Tensor], Tensor]

    @classmethod
    def from_module(cls, module: ModuleType) -> "Kernels":
        return cls(**{field.name: getattr(module, field.name) for field in fields(cls)})


def kernels_for(device: torch.device) -> Kernels:
    if device.type != "cuda":
        return Kernels.from_module(reference)
    from demask_shard.kernels import cuda  # CPU builds of torch come without Triton.

    cuda.fix_cublas_summation_order()
    return Kernels.from_module(cuda)
