"""Runs a sample through the engine's model, stage by stage. All ranks must do so together."""

from collections.abc import Iterator

import torch
from torch import Tensor

from demask_shard.models.config import MoeConfig
from demask_shard.models.model import Model
from demask_shard.running.staging import to_device
from demask_shard.step.segments import StepInputs
from demask_shard.verifying.differences import (
    MEDIAN_SHARE,
    REROUTED_SHARE,
    TOLERANCES,
    Difference,
    precision_of,
    row_errors,
)
from demask_shard.verifying.samples import Sample
from demask_shard.verifying.stages import EMBEDDING, LOGITS, Stages, layer_name

TRIES = 24
ROUNDING_SHARE = 1 / 20  # of a tolerance. In 16 bits, that is about one rounding.
MOST_WIDENING = 4  # of a tolerance, or a kernel that returns noise would excuse itself


class LayerRunner:
    """Its tensors come from the CPU and return there, as float32."""

    def __init__(self, model: Model, sample: Sample) -> None:
        self._model = model
        self._sample = sample
        self._lanes = model.backend.split.attention_groups
        self._inputs: StepInputs[Tensor] = StepInputs._make(
            to_device(sample.inputs(self._lanes), model.backend.device)
        )
        self._cache = model.new_cache(sample.slots, keeps_embeddings=False)

    def stages(self) -> Stages:
        """Each stage gets the output of the one before."""
        states = self._embed()
        outputs = {EMBEDDING: states}
        for number in range(self._model.config.num_layers):
            outputs[layer_name(number)] = states = self._run_layer(number, states)
        outputs[LOGITS] = self._logits(states)
        return Stages(self._sample, outputs, precision_of(self._model.backend))

    def differences(self, reference: Stages) -> Iterator[Difference]:
        """Each stage gets the reference's input, so a fault shows where it is and nowhere else."""
        precisions = (precision_of(self._model.backend), reference.precision)
        tolerance = max(TOLERANCES[precision] for precision in precisions)
        given = reference.outputs[EMBEDDING]
        got = self._embed()
        yield Difference.of(EMBEDDING, got, given, row_errors(got, given), tolerance)

        for number in range(self._model.config.num_layers):
            expected = reference.outputs[layer_name(number)]
            yield self._layer_difference(number, given, expected, tolerance)
            given = expected

        if (logits := reference.outputs.get(LOGITS)) is not None:
            got = self._logits(given)
            yield Difference.of(LOGITS, got, logits, row_errors(got, logits), tolerance)

    def _layer_difference(
        self, number: int, given: Tensor, expected: Tensor, tolerance: float
    ) -> Difference:
        """Inputs that differ by about one rounding show how much rounding can do to this layer."""
        noise = torch.Generator().manual_seed(number)
        rounding = ROUNDING_SHARE * min(tolerance, TOLERANCES["bfloat16"])
        is_exact = tolerance == TOLERANCES["float32"]

        def run_nearby() -> Tensor:
            nearby = given * (1 + rounding * torch.randn(given.shape, generator=noise))
            return self._run_layer(number, nearby)

        got = self._run_layer(number, given)
        errors = row_errors(got, expected, given)
        # A layer that magnifies rounding, as large biases on keys do, gets more room.
        spread = float(row_errors(run_nearby(), got, given).median())
        tolerance = max(tolerance, min(2 * spread / MEDIAN_SHARE, MOST_WIDENING * tolerance))

        # Where two experts nearly tie, rounding decides between them, so a token's best try counts.
        model = self._model
        has_experts = model.config.gemma or isinstance(model.specs[number].mlp, MoeConfig)
        for _ in range(TRIES if has_experts else 0):
            if errors.max() <= tolerance or errors.median() > tolerance:
                break
            tried = row_errors(run_nearby(), expected, given)
            errors = errors.where(errors <= tolerance, errors.minimum(tried))
        spare = int(REROUTED_SHARE * len(errors)) if has_experts and not is_exact else 0
        return Difference.of(layer_name(number), got, expected, errors, tolerance, spare)

    @torch.inference_mode()
    def _embed(self) -> Tensor:
        return self._model.embed(self._inputs, self._cache).chunk(self._lanes)[0].float().cpu()

    @torch.inference_mode()
    def _run_layer(self, number: int, states: Tensor) -> Tensor:
        """Under data-parallel attention, the groups take turns to answer for a layer."""
        states = self._as_input(states).repeat(self._lanes, 1)
        states = self._model.run_layer(number, states, self._inputs, self._cache)
        return states.chunk(self._lanes)[number % self._lanes].float().cpu()

    @torch.inference_mode()
    def _logits(self, states: Tensor) -> Tensor:
        return self._model.logits(self._as_input(states[self._sample.logit_rows()])).cpu()

    def _as_input(self, states: Tensor) -> Tensor:
        return states.to(self._model.backend.device, self._model.backend.dtype)
