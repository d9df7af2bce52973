"""The transformer that today's families share.

Each rank runs its share, and all get the same states.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from demask_common.errors import StartupError
from demask_shard.kernels.batch import TokenBatch
from demask_shard.kernels.experts import ExpertOutputs
from demask_shard.kernels.weights import Weight
from demask_shard.models.config import ModelConfig, MoeConfig
from demask_shard.models.layers.attention import Attention
from demask_shard.models.layers.backend import Backend
from demask_shard.models.layers.embedding import TokenTables
from demask_shard.models.layers.experts import Experts
from demask_shard.models.layers.feed_forward import FeedForward
from demask_shard.models.layers.rotary import rotary_table
from demask_shard.models.loading.layout import Layout
from demask_shard.models.loading.weights import WeightCopy
from demask_shard.models.specs import LayerSpec
from demask_shard.step.segments import StepInputs


class Cache(NamedTuple):
    """What the model remembers between steps, by slot."""

    kv: list[Tensor]  # one [2, slots, K, d] tensor per layer, each of its own shape
    kept: Tensor | None  # [slots, D] expected embeddings, for smoothing


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor
    attention: Attention
    mlp_norm: Tensor
    mlp: FeedForward | Experts


class Transformer:
    """It starts with empty weights, which `weight_copies` says how to fill."""

    def __init__(
        self, config: ModelConfig, specs: Sequence[LayerSpec], mask_id: int | None, backend: Backend
    ) -> None:
        self.config = config
        self.backend = backend
        rotary_specs = {spec.attention.rotary for spec in specs}
        self._rotary_tables = {spec: rotary_table(spec).to(backend.device) for spec in rotary_specs}
        self.layers = [self._build_layer(spec) for spec in specs]
        self.tables = TokenTables(config, mask_id, backend)
        self.final_norm = backend.empty(config.hidden_size)

        self.expert_layers = [layer.mlp for layer in self.layers if isinstance(layer.mlp, Experts)]
        if backend.split.expert_groups > 1 and not self.expert_layers:
            raise StartupError(
                f"--ep {backend.split.expert_groups} needs a model with experts", flags=["--ep"]
            )
        # [layers, held experts] How many tokens each expert took in the last forward.
        most_experts = max((experts.count for experts in self.expert_layers), default=0)
        self.expert_load = torch.zeros(
            len(specs), most_experts, dtype=torch.int32, device=backend.device
        )

    def forward(self, inputs: StepInputs[Tensor], cache: Cache) -> Tensor:
        """Writes the step's KV to the cache, and returns its normalised final states, [T, D]."""
        kernels = self.backend.kernels
        eps = self.config.norm_eps
        self.expert_load.zero_()
        batch = kernels.place_tokens(inputs)
        attention_by_spec = {layer.attention.spec: layer.attention for layer in self.layers}
        work = {spec: attention.plan(batch) for spec, attention in attention_by_spec.items()}

        embedded = self.tables.embed(inputs.token_ids)
        residual = kernels.blend_inputs(embedded, self.tables.mask_embedding, cache.kept, batch)
        del embedded
        update: Tensor | ExpertOutputs = torch.zeros_like(residual)
        # Reusing the name `update` frees each tensor early.
        for layer, kv, expert_load in zip(self.layers, cache.kv, self.expert_load, strict=True):
            update = kernels.add_rms_norm(update, residual, layer.attention_norm, eps)
            update = layer.attention(update, kv, batch, work[layer.attention.spec])
            update = self._all_reduce(update)
            update = kernels.add_rms_norm(update, residual, layer.mlp_norm, eps)
            update = self._all_reduce(_run_mlp(layer.mlp, update, batch, expert_load))
        return kernels.add_rms_norm(update, residual, self.final_norm, eps)

    def weight_copies(self, layout: Layout) -> list[WeightCopy]:
        copies = []
        for layer, stored in zip(self.layers, layout.layers, strict=True):
            copies.append(WeightCopy(Weight(layer.attention_norm), stored.attention_norm))
            copies += layer.attention.weight_copies(stored.attention)
            copies.append(WeightCopy(Weight(layer.mlp_norm), stored.mlp_norm))
            copies += layer.mlp.weight_copies(stored.mlp)
        copies.append(WeightCopy(Weight(self.final_norm), layout.final_norm))
        return copies + self.tables.weight_copies(layout)

    def new_cache(self, slots: int, smoothing: bool) -> Cache:
        kv = [self.backend.empty(*layer.attention.kv_shape(slots)) for layer in self.layers]
        kept = self.backend.empty(slots, self.config.hidden_size) if smoothing else None
        return Cache(kv, kept)

    def cache_bytes_per_slot(self, smoothing: bool) -> int:
        values = sum(math.prod(layer.attention.kv_shape(1)) for layer in self.layers)
        if smoothing:
            values += self.config.hidden_size
        return values * self.backend.dtype.itemsize

    def _build_layer(self, spec: LayerSpec) -> Layer:
        backend = self.backend
        hidden_size = self.config.hidden_size
        rotary = self._rotary_tables[spec.attention.rotary]
        attention = Attention(spec.attention, hidden_size, self.config.norm_eps, rotary, backend)
        mlp: FeedForward | Experts
        if isinstance(spec.mlp, MoeConfig):
            mlp = Experts(spec.mlp, hidden_size, backend)
        else:
            mlp = FeedForward(spec.mlp, hidden_size, backend)
        return Layer(backend.empty(hidden_size), attention, backend.empty(hidden_size), mlp)

    def _all_reduce(self, partial: Tensor | ExpertOutputs) -> Tensor | ExpertOutputs:
        if self.backend.group.size == 1:
            return partial
        if isinstance(partial, ExpertOutputs):
            partial = self.backend.kernels.sum_experts(partial)
        return self.backend.group.all_reduce(partial)


def _run_mlp(
    mlp: FeedForward | Experts, x: Tensor, batch: TokenBatch, expert_load: Tensor
) -> Tensor | ExpertOutputs:
    return mlp(x, batch, expert_load) if isinstance(mlp, Experts) else mlp(x, batch)
