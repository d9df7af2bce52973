"""The operations that the model is built from, each as a Triton kernel and as a plain PyTorch twin.

The twins in `reference` say what each operation means. They are the CPU path and the kernels' test oracle.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields
from types import ModuleType

import torch
from torch import Tensor

from demask_shard.kernels import reference
from demask_shard.kernels.batch import AttentionWork, RowBatch, TokenBatch
from demask_shard.kernels.experts import Choices, ExpertMatrices
from demask_shard.kernels.routing import Routing, RoutingRule


@dataclass(frozen=True)
class Kernels:
    """One implementation of every operation."""

    blend_inputs: Callable[[Tensor, Tensor, Tensor | None, TokenBatch], Tensor]
    add_rms_norm: Callable[[Tensor | Choices, Tensor, Tensor, float], Tensor]
    rotate_and_store: Callable[[Tensor, Tensor | None, float, Tensor, Tensor, TokenBatch], Tensor]
    divide_attention: Callable[[TokenBatch, int], AttentionWork]
    attend: Callable[[Tensor, Tensor, TokenBatch, AttentionWork], Tensor]
    tile_tokens: Callable[[int], int]
    gated_silu: Callable[[Tensor], Tensor]
    linear_float32: Callable[[Tensor, Tensor], Tensor]
    route: Callable[[Tensor, Tensor, RoutingRule, Tensor, Tensor], Routing]
    run_experts: Callable[[Tensor, ExpertMatrices, ExpertMatrices, Routing], Choices]
    sum_choices: Callable[[Choices], Tensor]
    summarize_greedily: Callable[[Tensor, Tensor, int, int], Tensor]
    summarize_logits: Callable[[Tensor, RowBatch, int, int], Tensor]
    merge_summaries: Callable[[Tensor], Tensor]

    @classmethod
    def from_module(cls, module: ModuleType) -> "Kernels":
        return cls(**{field.name: getattr(module, field.name) for field in fields(cls)})


def kernels_for(device: torch.device) -> Kernels:
    if device.type == "cuda":
        from demask_shard.kernels import cuda  # CPU builds of torch come without Triton

        return Kernels.from_module(cuda)
    return Kernels.from_module(reference)
