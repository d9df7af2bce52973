"""What every model has, whatever its layers compute.

Each rank runs its share, and all get the same states.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from demask_common.errors import StartupError
from demask_shard.kernels.experts import ExpertOutputs
from demask_shard.kernels.weights import Weight
from demask_shard.models.config import ModelConfig
from demask_shard.models.layers.attention import Attention
from demask_shard.models.layers.backend import Backend
from demask_shard.models.layers.embedding import TokenTables
from demask_shard.models.layers.experts import Experts
from demask_shard.models.layers.linear import Matrix
from demask_shard.models.layers.rotary import position_tables
from demask_shard.models.loading.layout import Layout
from demask_shard.models.loading.weights import WeightCopy
from demask_shard.models.specs import LayerSpec
from demask_shard.step.segments import StepInputs


class Cache(NamedTuple):
    """What the model remembers between steps, by slot."""

    kv: list[Tensor]  # one [2, slots, K, d] tensor per layer, each of its own shape
    kept: Tensor | None  # [slots, D] expected embeddings, for smoothing and self-conditioning
    has_window_pool: bool = False  # whether sliding layers have slots and page tables of their own


class Model(ABC):
    """It starts with empty weights, which `weight_copies` says how to fill."""

    def __init__(
        self, config: ModelConfig, specs: Sequence[LayerSpec], mask_id: int | None, backend: Backend
    ) -> None:
        self.config = config
        self.specs = specs
        self.backend = backend
        shapes = {spec.attention for spec in specs}
        tables = {shape: position_tables(shape, backend.device) for shape in shapes}
        self.attentions = [
            Attention(
                spec.attention, config.hidden_size, config.norm_eps, tables[spec.attention], backend
            )
            for spec in specs
        ]
        # Layers of one spec share a step's plan, so one of them stands for all.
        self._layer_of_spec = {spec.attention: number for number, spec in enumerate(specs)}
        self.expert_layers = self._build_layers(specs)
        self.tables = TokenTables(config, mask_id, backend)
        self.final_norm = backend.empty(config.hidden_size)

        if backend.split.expert_groups > 1 and not self.expert_layers:
            raise StartupError(
                f"--ep {backend.split.expert_groups} needs a model with experts", flags=["--ep"]
            )
        # [layers, held experts] How many tokens each expert took in the last forward.
        most_experts = max((experts.count for experts in self.expert_layers), default=0)
        self.expert_load = torch.zeros(
            len(specs), most_experts, dtype=torch.int32, device=backend.device
        )

    @abstractmethod
    def forward(self, inputs: StepInputs[Tensor], cache: Cache) -> Tensor:
        """Writes the step's KV to the cache, and returns its normalised final states, [T, D]."""

    # The next three do the work of `forward` in stages, which `demask verify` compares.

    @abstractmethod
    def embed(self, inputs: StepInputs[Tensor], cache: Cache) -> Tensor:
        """The first layer's input, [T, D]."""

    @abstractmethod
    def run_layer(
        self, number: int, states: Tensor, inputs: StepInputs[Tensor], cache: Cache
    ) -> Tensor:
        """The next layer's input. It leaves `states` as they are."""

    def logits(self, states: Tensor) -> Tensor:
        """From the last layer's output, float32 [T, vocabulary], before any cap."""
        kernels = self.backend.kernels
        normalized = kernels.add_rms_norm(states, None, self.final_norm, self.config.norm_eps)
        own = kernels.linear_float32(normalized, self.tables.head.weight)
        return self.backend.group.all_gather(own).flatten(1)

    def small_step_matrices(self) -> list[Matrix]:
        """The dense matrices that packed copies would speed up.

        A model whose steps are all large has none.
        """
        return []

    def weight_copies(self, layout: Layout) -> list[WeightCopy]:
        final_norm = WeightCopy(Weight(self.final_norm), layout.final_norm)
        return [*self._layer_copies(layout), final_norm, *self.tables.weight_copies(layout)]

    def new_cache(self, slots: int, keeps_embeddings: bool, window_slots: int = 0) -> Cache:
        """Without `window_slots`, sliding layers use the same slots as the others."""
        kv = []
        for attention in self.attentions:
            own_slots = window_slots if window_slots and attention.spec.window else slots
            kv.append(self.backend.empty(*attention.kv_shape(own_slots)))
        kept = None
        if keeps_embeddings:  # Every rank needs those of all attention groups.
            all_slots = slots * self.backend.split.attention_groups
            kept = self.backend.empty(all_slots, self.config.hidden_size)
        return Cache(kv, kept, has_window_pool=window_slots > 0)

    def cache_bytes_per_slot(self, keeps_embeddings: bool) -> int:
        """For a slot of the main pool, which holds no sliding layer's KV."""
        kept_values = self.config.hidden_size * self.backend.split.attention_groups
        kept_bytes = kept_values * self.backend.dtype.itemsize if keeps_embeddings else 0
        return kept_bytes + self._kv_bytes(each for each in self.attentions if not each.spec.window)

    def window_bytes_per_slot(self) -> int:
        return self._kv_bytes(each for each in self.attentions if each.spec.window)

    def _kv_bytes(self, attentions: Iterable[Attention]) -> int:
        values = sum(math.prod(attention.kv_shape(1)) for attention in attentions)
        return values * self.backend.dtype.itemsize

    @abstractmethod
    def _build_layers(self, specs: Sequence[LayerSpec]) -> list[Experts]:
        """Builds the layers around `attentions`, and returns the experts among them."""

    @abstractmethod
    def _layer_copies(self, layout: Layout) -> list[WeightCopy]: ...

    def _all_reduce(self, partial: Tensor | ExpertOutputs) -> Tensor | ExpertOutputs:
        if self.backend.group.size == 1:
            return partial
        if isinstance(partial, ExpertOutputs):
            partial = self.backend.kernels.sum_experts(partial)
        return self.backend.group.all_reduce(partial)
