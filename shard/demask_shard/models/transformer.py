"""The pre-norm transformer that all families but DiffusionGemma share."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from demask_shard.kernels.batch import TokenBatch
from demask_shard.kernels.experts import ExpertOutputs
from demask_shard.kernels.weights import Weight
from demask_shard.models.config import MoeConfig
from demask_shard.models.layers.attention import Attention, AttentionPlan
from demask_shard.models.layers.experts import Experts
from demask_shard.models.layers.feed_forward import FeedForward
from demask_shard.models.layers.linear import Matrix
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
        plans = {
            spec: self.attentions[number].plan(batch, cache.kv[number])
            for spec, number in self._layer_of_spec.items()
        }

        residual = self._embed(batch, cache)
        update: Tensor | ExpertOutputs = torch.zeros_like(residual)
        # Reusing the name `update` frees each tensor early.
        for number, layer in enumerate(self.layers):
            update = kernels.add_rms_norm(update, residual, layer.attention_norm, eps)
            update = self._mix(number, update, residual, cache, batch, plans[layer.attention.spec])
        return kernels.add_rms_norm(update, residual, self.final_norm, eps)

    def embed(self, inputs: StepInputs[Tensor], cache: Cache) -> Tensor:
        return self._embed(self.backend.kernels.place_tokens(inputs), cache)

    def run_layer(
        self, number: int, states: Tensor, inputs: StepInputs[Tensor], cache: Cache
    ) -> Tensor:
        kernels = self.backend.kernels
        eps = self.config.norm_eps
        layer = self.layers[number]
        self.expert_load.zero_()
        batch = kernels.place_tokens(inputs)
        residual = states.clone()
        x = kernels.add_rms_norm(residual, None, layer.attention_norm, eps)
        plan = layer.attention.plan(batch, cache.kv[number])
        update = self._mix(number, x, residual, cache, batch, plan)
        kernels.add_rms_norm(update, residual, self.final_norm, eps)  # Only its sum is wanted.
        return residual

    def small_step_matrices(self) -> list[Matrix]:
        matrices = [self.tables.head]
        for layer in self.layers:
            matrices += [layer.attention.qkv, layer.attention.output]
            dense = layer.mlp.shared if isinstance(layer.mlp, Experts) else layer.mlp
            if dense:
                matrices += [dense.gate_up, dense.down]
        return matrices

    def _embed(self, batch: TokenBatch, cache: Cache) -> Tensor:
        embedded = self.tables.embed(batch.inputs.token_ids)
        mask_embedding = self.tables.mask_embedding
        return self.backend.kernels.blend_inputs(embedded, mask_embedding, cache.kept, batch)

    def _mix(
        self,
        number: int,
        x: Tensor,
        residual: Tensor,
        cache: Cache,
        batch: TokenBatch,
        plan: AttentionPlan,
    ) -> Tensor | ExpertOutputs:
        """A layer after its first norm. Attention's output is added to `residual` in place.

        The feed-forward's is returned, so that the next norm can add it in the same kernel.
        """
        layer = self.layers[number]
        update = self._all_reduce(layer.attention(x, cache.kv[number], plan))
        x = self.backend.kernels.add_rms_norm(
            update, residual, layer.mlp_norm, self.config.norm_eps
        )
        return self._all_reduce(_run_mlp(layer.mlp, x, batch, self.expert_load[number]))

    def _build_layers(self, specs: Sequence[LayerSpec]) -> list[Experts]:
        backend = self.backend
        hidden_size = self.config.hidden_size
        self.layers = []
        for spec, attention in zip(specs, self.attentions, strict=True):
            mlp: FeedForward | Experts
            if isinstance(spec.mlp, MoeConfig):
                mlp = Experts(spec.mlp, hidden_size, backend)
            else:
                mlp = FeedForward(spec.mlp, hidden_size, backend, backend.dense_format)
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
