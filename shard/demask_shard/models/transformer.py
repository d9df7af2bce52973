"""The pre-norm transformer that all families but DiffusionGemma share."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from demask_shard.kernels.batch import TokenBatch
from demask_shard.kernels.experts import ExpertOutputs
from demask_shard.kernels.weights import Weight
from demask_shard.models.config import MoeConfig
from demask_shard.models.layers.attention import Attention
from demask_shard.models.layers.experts import Experts
from demask_shard.models.layers.feed_forward import FeedForward
from demask_shard.models.loading.layout import Layout
from demask_shard.models.loading.weights import WeightCopy
from demask_shard.models.model import Cache, Model
from demask_shard.models.specs import LayerSpec
from demask_shard.step.segments import StepInputs


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor
    attention: Attention
    mlp_norm: Tensor
    mlp: FeedForward | Experts


class Transformer(Model):
    def forward(self, inputs: StepInputs[Tensor], cache: Cache) -> Tensor:
        kernels = self.backend.kernels
        eps = self.config.norm_eps
        self.expert_load.zero_()
        batch = kernels.place_tokens(inputs)
        attention_by_spec = {attention.spec: attention for attention in self.attentions}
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

    def _build_layers(self, specs: Sequence[LayerSpec]) -> list[Experts]:
        backend = self.backend
        hidden_size = self.config.hidden_size
        self.layers = []
        for spec, attention in zip(specs, self.attentions, strict=True):
            mlp: FeedForward | Experts
            if isinstance(spec.mlp, MoeConfig):
                mlp = Experts(spec.mlp, hidden_size, backend)
            else:
                mlp = FeedForward(spec.mlp, hidden_size, backend)
            self.layers.append(
                Layer(backend.empty(hidden_size), attention, backend.empty(hidden_size), mlp)
            )
        return [layer.mlp for layer in self.layers if isinstance(layer.mlp, Experts)]

    def _layer_copies(self, layout: Layout) -> list[WeightCopy]:
        copies = []
        for layer, stored in zip(self.layers, layout.layers, strict=True):
            copies.append(WeightCopy(Weight(layer.attention_norm), stored.attention_norm))
            copies += layer.attention.weight_copies(stored.attention)
            copies.append(WeightCopy(Weight(layer.mlp_norm), stored.mlp_norm))
            copies += layer.mlp.weight_copies(stored.mlp)
        return copies


def _run_mlp(
    mlp: FeedForward | Experts, x: Tensor, batch: TokenBatch, expert_load: Tensor
) -> Tensor | ExpertOutputs:
    return mlp(x, batch, expert_load) if isinstance(mlp, Experts) else mlp(x, batch)
