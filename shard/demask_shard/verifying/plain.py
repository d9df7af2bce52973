"""The plain reference: PyTorch's own operations in float32 on the CPU, with one layer in memory."""

from collections.abc import Iterator
from copy import copy

import torch
from torch import Tensor

from demask_shard.engine.device import count_gpus_for
from demask_shard.engine.model_setup import empty_model, load_draft_adapter
from demask_shard.engine.options import EngineOptions
from demask_shard.kernels import kernels_for
from demask_shard.models.layers.backend import Backend
from demask_shard.models.loading.adapter import LoraAdapter
from demask_shard.models.loading.checkpoint import Checkpoint
from demask_shard.models.loading.read_ahead import CPU
from demask_shard.models.loading.sources import (
    RandomSource,
    SafetensorsSource,
    WeightSource,
    tensors_of,
)
from demask_shard.models.loading.weights import WeightCopy, load_weights
from demask_shard.running.packing import HostInputs
from demask_shard.running.parking import WeightMemory
from demask_shard.running.staging import to_device
from demask_shard.step.segments import StepInputs
from demask_shard.verifying.differences import Predictions
from demask_shard.verifying.generation import Generation
from demask_shard.verifying.samples import Sample
from demask_shard.verifying.stages import EMBEDDING, LOGITS, Stages, layer_name


class PlainReference:
    def __init__(self, checkpoint: Checkpoint, mask_id: int | None, options: EngineOptions) -> None:
        checkpoint = copy(checkpoint)  # The files may correct its config.
        self._source = _source_for(checkpoint, mask_id, options)
        backend = Backend(device=CPU, dtype=torch.float32, kernels=kernels_for(CPU))
        # Memory that has not been written takes no room, so a model of any size can be built.
        self._model = empty_model(checkpoint, mask_id, backend)
        layout = self._source.layout
        if isinstance(self._source, SafetensorsSource):
            load_draft_adapter(self._model, checkpoint, layout)

        lasting = self._model.weight_copies(layout)
        self._layers: list[tuple[list[WeightCopy], WeightMemory]] = []
        for number in range(checkpoint.config.num_layers):
            names = layout.names_in_layer(number)
            matrices = [each for each in lasting if _is_matrix_among(each, names)]
            lasting = [each for each in lasting if not _is_matrix_among(each, names)]
            memory = WeightMemory(matrices)
            memory.free()
            self._layers.append((matrices, memory))
        load_weights(lasting, self._source, hashes=False)

    @torch.no_grad()
    def stages(self, sample: Sample) -> Stages:
        inputs = _as_tensors(sample.inputs())
        cache = self._model.new_cache(sample.slots, keeps_embeddings=False)
        states = self._model.embed(inputs, cache)
        outputs = {EMBEDDING: states}
        for number in self._each_layer():
            states = self._model.run_layer(number, states, inputs, cache)
            outputs[layer_name(number)] = states
        outputs[LOGITS] = self._model.logits(states[sample.logit_rows()])
        return Stages(sample, outputs)

    @torch.no_grad()
    def replay(self, generation: Generation) -> Iterator[tuple[Predictions, Tensor]]:
        """Yields the engine's predictions in each step, and our logits for the same rows.

        All steps pass a layer before the next is read. That works since their inputs are known.
        """
        model, steps = self._model, generation.steps
        window_slots = generation.slots if generation.has_window_pool else 0
        cache = model.new_cache(generation.slots, False, window_slots)
        inputs = [_as_tensors(step.inputs) for step in steps]
        states = []
        for step, columns in zip(steps, inputs, strict=True):
            kept = None if step.kept is None else step.kept.float()
            states.append(model.embed(columns, cache._replace(kept=kept)))
        for number in self._each_layer():
            for index, columns in enumerate(inputs):
                states[index] = model.run_layer(number, states[index], columns, cache)

        cap = model.tables.logit_cap
        for step, final in zip(steps, states, strict=True):
            if len(step.rows):
                logits = model.logits(final[step.rows])
                yield step.predictions, cap * (logits / cap).tanh() if cap else logits

    def _each_layer(self) -> Iterator[int]:
        """Yields each layer's number while its matrices are loaded."""
        for number, (matrices, memory) in enumerate(self._layers):
            memory.allocate()
            load_weights(matrices, self._source, hashes=False)
            yield number
            memory.free()


def _source_for(
    checkpoint: Checkpoint, mask_id: int | None, options: EngineOptions
) -> WeightSource:
    if options.load_format == "random":  # Its values depend on the device that draws them.
        device = torch.device("cuda" if count_gpus_for(options.device) else "cpu")
        return RandomSource(checkpoint, mask_id, device)
    adapter = LoraAdapter(options.adapter) if options.adapter else None
    return SafetensorsSource(checkpoint, tensors_of(checkpoint, adapter, torch.float32))


def _is_matrix_among(weight: WeightCopy, names: set[str]) -> bool:
    return weight.destination.values.ndim > 1 and weight.stored.name in names


def _as_tensors(inputs: HostInputs) -> StepInputs[Tensor]:
    return StepInputs._make(to_device(inputs, CPU))
