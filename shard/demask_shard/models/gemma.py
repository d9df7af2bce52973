"""DiffusionGemma's text path.

One set of weights runs in two modes, token by token. The *encoder* writes the KV of final tokens.
The *decoder* runs on segments of `Pass.CANVAS`, and has its own inputs and layer scalars.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from demask_shard.kernels.batch import TokenBatch
from demask_shard.kernels.gemma_norms import LayerEndWeights
from demask_shard.kernels.weights import Weight, WeightFormat
from demask_shard.models.config import ModelConfig
from demask_shard.models.layers.attention import Attention, AttentionPlan
from demask_shard.models.layers.backend import Backend
from demask_shard.models.layers.experts import Experts
from demask_shard.models.layers.feed_forward import FeedForward
from demask_shard.models.loading.layout import LayerLayout, Layout
from demask_shard.models.loading.weights import WeightCopy
from demask_shard.models.model import Cache, Model
from demask_shard.models.specs import FeedForwardSpec, LayerSpec
from demask_shard.step.pages import PAGE_SIZE
from demask_shard.step.segments import Geometry, Pass, StepInputs


class GemmaLayer:
    """A dense feed-forward and experts run side by side, and every part has a norm at both ends."""

    def __init__(
        self, attention: Attention, dense: FeedForwardSpec, config: ModelConfig, backend: Backend
    ) -> None:
        assert config.moe
        width = config.hidden_size
        self.attention = attention
        self.dense = FeedForward(dense, width, backend, backend.dense_format)
        self.experts = Experts(config.moe, width, backend, softmax_temperature=math.sqrt(width))
        self.attention_input_norm = backend.empty(width)
        self.attention_output_norm = backend.empty(width)
        self.dense_input_norm = backend.empty(width)
        self.router_norm = backend.empty(width)
        self.experts_input_norm = backend.empty(width)
        self.end = LayerEndWeights(
            dense_norm=backend.empty(width),
            experts_norm=backend.empty(width),
            sum_norm=backend.empty(width),
            encoder_scalar=backend.empty(1),
            decoder_scalar=backend.empty(1),
        )

    def weight_copies(self, stored: LayerLayout) -> list[WeightCopy]:
        assert stored.gemma
        vectors = [
            (self.attention_input_norm, stored.attention_norm),
            (self.attention_output_norm, stored.gemma.attention_output_norm),
            (self.dense_input_norm, stored.mlp_norm),
            (self.end.dense_norm, stored.gemma.dense_output_norm),
            (self.router_norm, stored.gemma.router_norm),
            (self.experts_input_norm, stored.gemma.experts_input_norm),
            (self.end.experts_norm, stored.gemma.experts_output_norm),
            (self.end.sum_norm, stored.gemma.output_norm),
            (self.end.encoder_scalar, stored.gemma.encoder_scalar),
            (self.end.decoder_scalar, stored.gemma.decoder_scalar),
        ]
        return [
            *self.attention.weight_copies(stored.attention),
            *self.dense.weight_copies(stored.mlp),
            *self.experts.weight_copies(stored.gemma.experts),
            *(WeightCopy(Weight(vector), source) for vector, source in vectors),
        ]


class Gemma(Model):
    def forward(self, inputs: StepInputs[Tensor], cache: Cache) -> Tensor:
        self.expert_load.zero_()
        views = {
            spec: self._view_of(inputs, cache, number)
            for spec, number in self._layer_of_spec.items()
        }
        batch, _ = views[self.attentions[-1].spec]  # The last layer is global.
        in_canvas = _in_canvas(batch)

        states = self._embed(batch, in_canvas, cache.kept)
        for number, attention in enumerate(self.attentions):
            self._run_layer(number, states, cache, in_canvas, views[attention.spec])
        return self._norm(states, self.final_norm)

    def embed(self, inputs: StepInputs[Tensor], cache: Cache) -> Tensor:
        batch = self.backend.kernels.place_tokens(inputs)
        return self._embed(batch, _in_canvas(batch), cache.kept)

    def run_layer(
        self, number: int, states: Tensor, inputs: StepInputs[Tensor], cache: Cache
    ) -> Tensor:
        self.expert_load.zero_()
        batch, plan = self._view_of(inputs, cache, number)
        states = states.clone()
        self._run_layer(number, states, cache, _in_canvas(batch), (batch, plan))
        return states

    def _run_layer(
        self,
        number: int,
        states: Tensor,
        cache: Cache,
        in_canvas: Tensor,
        view: tuple[TokenBatch, AttentionPlan],
    ) -> None:
        """Changes `states` in place."""
        kernels, group = self.backend.kernels, self.backend.group
        layer = self.layers[number]
        batch, plan = view
        x = self._norm(states, layer.attention_input_norm)
        attended = group.all_reduce(layer.attention(x, cache.kv[number], plan))

        input_norms = (layer.dense_input_norm, layer.router_norm, layer.experts_input_norm)
        dense_input, router_input, experts_input = kernels.norm_before_feed_forwards(
            attended, states, layer.attention_output_norm, input_norms, self._eps
        )
        dense = group.all_reduce(layer.dense(dense_input, batch))
        logits = layer.experts.router_logits(router_input)
        experts = layer.experts.run(experts_input, logits, batch, self.expert_load[number])
        kernels.norm_after_feed_forwards(
            dense, self._all_reduce(experts), states, in_canvas, layer.end, self._eps
        )

    def _view_of(
        self, inputs: StepInputs[Tensor], cache: Cache, number: int
    ) -> tuple[TokenBatch, AttentionPlan]:
        """The step as that layer sees it, and all others of the same spec."""
        attention = self.attentions[number]
        if window := attention.spec.window:
            segments = inputs.segments.clone()
            segment: Geometry[Tensor] = Geometry._make(segments.T)
            segment.lookback.clamp_(max=window - 1)
            if cache.has_window_pool:  # The window's page table follows the usual one.
                segment.first_page.add_(
                    (segment.start + segment.length + PAGE_SIZE - 1) // PAGE_SIZE
                )
            inputs = inputs._replace(segments=segments)
        batch = self.backend.kernels.place_tokens(inputs)
        return batch, attention.plan(batch, cache.kv[number])

    def _embed(self, batch: TokenBatch, in_canvas: Tensor, kept: Tensor | None) -> Tensor:
        """A canvas token also sees the embedding that the last step expected at its position."""
        embedded = self.tables.embed(batch.inputs.token_ids) * self._embedding_scale
        # Blending into zeros fetches the kept vectors. A canvas's first step gets the zeros.
        expected = self.backend.kernels.blend_inputs(
            torch.zeros_like(embedded), self.tables.mask_embedding, kept, batch
        )
        expected = self._norm(expected * self._embedding_scale, self.conditioning_norm)
        conditioning = self.backend.group.all_reduce(self.conditioning(expected, batch))
        conditioned = self._norm(embedded + conditioning, self._ones)
        return torch.where(in_canvas, conditioned, embedded)

    def _norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return self.backend.kernels.add_rms_norm(x, None, weight, self._eps)

    def _build_layers(self, specs: Sequence[LayerSpec]) -> list[Experts]:
        config, backend = self.config, self.backend
        dense = specs[0].mlp
        assert isinstance(dense, FeedForwardSpec)
        self.layers = [GemmaLayer(each, dense, config, backend) for each in self.attentions]
        self.conditioning = FeedForward(dense, config.hidden_size, backend, WeightFormat.PLAIN)
        self.conditioning_norm = backend.empty(config.hidden_size)
        self._ones = backend.empty(config.hidden_size).fill_(1)
        self._eps = config.norm_eps
        # The model's own code rounds this factor to its dtype.
        self._embedding_scale = backend.empty(1).fill_(math.sqrt(config.hidden_size))
        return [layer.experts for layer in self.layers]

    def _layer_copies(self, layout: Layout) -> list[WeightCopy]:
        assert layout.conditioning
        copies = [WeightCopy(Weight(self.conditioning_norm), layout.conditioning.norm)]
        copies += self.conditioning.weight_copies(layout.conditioning.mlp)
        for layer, stored in zip(self.layers, layout.layers, strict=True):
            copies += layer.weight_copies(stored)
        return copies


def _in_canvas(batch: TokenBatch) -> Tensor:
    """[T, 1] Whether each token goes through the decoder."""
    return (batch.kinds == Pass.CANVAS)[:, None]
