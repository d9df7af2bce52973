"""One rank's share of the weights as the kernels want them, and their assembly from a source."""

import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass, is_dataclass

import torch
from torch import Tensor

from demask_shard.kernels.experts import FP8, ExpertMatrices, quantize
from demask_shard.kernels.routing import RoutingRule
from demask_shard.models.config import ModelConfig, MoeConfig
from demask_shard.models.layout import LayerLayout, MoeLayout, Stored
from demask_shard.models.parallel import Split
from demask_shard.models.sources import WeightSource, digest

log = logging.getLogger(__name__)

PROGRESS_SECONDS = 2.0


@dataclass(frozen=True)
class Ffn:
    gate_up: Tensor  # [2I, D]
    down: Tensor  # [D, I]


@dataclass(frozen=True)
class Moe:
    rule: RoutingRule
    router: Tensor  # [E, D]
    bias: Tensor  # [E] float32
    gate_up: ExpertMatrices  # [held, 2I, D]
    down: ExpertMatrices  # [held, D, I]


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor  # [D]
    qkv: Tensor  # [(H + 2K) * d, D]
    qk_norm: Tensor | None  # [2, d]
    attention_output: Tensor  # [D, H * d]
    mlp_norm: Tensor  # [D]
    mlp: Ffn | Moe


@dataclass(frozen=True)
class Weights:
    embedding: Tensor  # [V, D]
    mask_embedding: Tensor  # [D]
    layers: list[Layer]
    final_norm: Tensor  # [D]
    head: Tensor  # [V, D]
    digest: str  # tells checkpoints of one shape apart, and a quantized one from its original

    @property
    def nbytes(self) -> int:
        return sum({tensor.data_ptr(): tensor.nbytes for tensor in _tensors(self)}.values())  # a tied head counts once


def _tensors(node: object) -> Iterator[Tensor]:
    if isinstance(node, Tensor):
        yield node
    elif isinstance(node, list | tuple) or is_dataclass(node):
        for child in node if isinstance(node, list | tuple) else vars(node).values():
            yield from _tensors(child)


@dataclass(frozen=True)
class WeightLoader:
    config: ModelConfig
    source: WeightSource
    device: torch.device
    dtype: torch.dtype
    split: Split
    fp8_experts: bool = False

    def load(self, mask_id: int | None) -> Weights:
        layout = self.source.layout
        layers, reported = [], time.monotonic()
        for number, layer in enumerate(layout.layers, start=1):
            layers.append(self._layer(layer))
            if number == len(layout.layers) or time.monotonic() - reported > PROGRESS_SECONDS:
                log.info("loading weights: layer %d of %d", number, len(layout.layers))
                reported = time.monotonic()
        token_ids = self.split.part(self.config.vocab_size)
        embedding = self._read(layout.embedding[token_ids])
        head = embedding if self.config.tied_head else self._read(layout.head[token_ids])
        mask_embedding = self._read(layout.embedding[mask_id or 0])  # unused where there is no mask
        identity = digest(self.source) + " with fp8 experts" * self.fp8_experts
        return Weights(embedding, mask_embedding, layers, self._read(layout.final_norm), head, identity)

    def _layer(self, layer: LayerLayout) -> Layer:
        attention, mlp = layer.attention, layer.mlp
        if isinstance(mlp, MoeLayout):
            assert self.config.moe
            loaded_mlp: Ffn | Moe = self._moe(mlp, self.config.moe)
        else:
            mlp = mlp.channels(self.split.part(self.config.ffn_size))
            loaded_mlp = Ffn(self._read(mlp.gate, mlp.up), self._read(mlp.down))
        heads, kv_heads = self.split.part(attention.query.shape[0]), self.split.kv_part(self.config)
        return Layer(
            self._read(layer.attention_norm),
            self._read(attention.query[heads], attention.key[kv_heads], attention.value[kv_heads]),
            self._read(*attention.qk_norm).view(2, -1) if attention.qk_norm else None,
            self._read(attention.output[:, heads]),
            self._read(layer.mlp_norm),
            loaded_mlp,
        )

    def _moe(self, layout: MoeLayout, moe: MoeConfig) -> Moe:
        held, size = self.split.experts(moe.num_experts), moe.expert_size
        experts = [layout.experts[expert] for expert in held]
        if (shared := layout.shared) and self.split.holds_shared_experts:
            experts += [shared.channels(slice(n * size, (n + 1) * size)) for n in range(moe.num_shared)]
        experts = [expert.channels(self.split.expert_part(size)) for expert in experts]
        rule = RoutingRule(
            moe.top_k, moe.sigmoid, moe.groups, moe.top_groups, moe.normalize, moe.scale, len(experts) - len(held), held
        )
        bias = self.source.read(layout.bias) if layout.bias else torch.zeros(moe.num_experts)
        return Moe(
            rule,
            self._read(layout.router),
            bias.to(self.device, torch.float32, copy=True),
            self._read_experts([matrix for expert in experts for matrix in (expert.gate, expert.up)], len(experts)),
            self._read_experts([expert.down for expert in experts], len(experts)),
        )

    def _read_experts(self, parts: list[Stored], experts: int) -> ExpertMatrices:
        """Parts of one shape, equally many for each expert."""
        rows, inputs = parts[0].shape
        if not self.fp8_experts:
            return ExpertMatrices(self._read(*parts).view(experts, -1, inputs))
        values = torch.empty(len(parts), rows, inputs, dtype=FP8, device=self.device)
        scales = torch.empty(len(parts), rows, dtype=torch.float32, device=self.device)
        for index, part in enumerate(parts):  # one at a time, so that the card need never hold the wide ones
            values[index], scales[index] = quantize(self.source.read(part).to(self.device))
        return ExpertMatrices(values.view(experts, -1, inputs), scales.view(experts, -1))

    def _read(self, *parts: Stored) -> Tensor:
        """The parts, joined along their first axis."""
        lengths = [part.shape[0] for part in parts]
        joined = torch.empty(sum(lengths), *parts[0].shape[1:], dtype=self.dtype, device=self.device)
        for target, part in zip(joined.split(lengths), parts, strict=True):
            target.copy_(self.source.read(part))
        return joined
