"""A verification from start to end."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from demask_common.errors import StartupError
from demask_shard.engine.model_setup import open_checkpoint
from demask_shard.models.loading.vocabulary import Vocabulary
from demask_shard.server.description import describe
from demask_shard.server.options import ShardConfig
from demask_shard.step.segments import NO_MASK
from demask_shard.verifying import report
from demask_shard.verifying.differences import Agreement
from demask_shard.verifying.options import VerifyOptions
from demask_shard.verifying.plain import PlainReference
from demask_shard.verifying.samples import Sample, requests_for, sample_of, sample_prompts
from demask_shard.verifying.stages import LOGITS, Stages, layer_name
from demask_shard.verifying.trial import Outcome, RunTrial, Trial, run_on_ranks

if TYPE_CHECKING:
    from demask_shard.verifying.transformers_class import TransformersReference


class Verification:
    def __init__(
        self, config: ShardConfig, options: VerifyOptions, say: Callable[[str], None]
    ) -> None:
        _check_options(config, options)
        self._options = options
        self._say = say
        self._checkpoint = open_checkpoint(config.options)
        self._vocabulary = Vocabulary(self._checkpoint)
        self._model = describe(self._checkpoint, self._vocabulary, config)
        self._model.context_length = (
            config.options.context_length or self._checkpoint.config.max_positions
        )
        self._prompts = sample_prompts(options.prompt, self._vocabulary, self._model)
        requests_for(self._prompts, options.max_tokens, self._model)  # It refuses what cannot fit.

        mask_id = self._model.mask_id if self._model.HasField("mask_id") else None
        self._mask_id = NO_MASK if mask_id is None else mask_id
        self._plain = PlainReference(self._checkpoint, mask_id, config.options)
        self._transformers: TransformersReference | None = None
        if options.reference == "transformers":
            from demask_shard.verifying import transformers_class  # It takes seconds to import.

            self._transformers = transformers_class.TransformersReference(
                self._checkpoint, config.options
            )
        # The engine itself never runs a checkpoint's code, and must load the same commit.
        own = replace(config.options, trust_remote_code=False, revision=self._checkpoint.commit)
        self._config = replace(config, options=own)

    def run(self, run_trial: RunTrial = run_on_ranks) -> bool:
        """Returns whether the engine agrees with the reference."""
        options = self._options
        reference = self._reference_stages(sample_of(self._prompts, self._model))
        trial = Trial(reference, self._prompts, options.max_tokens, wants_stages=bool(options.dump))
        outcome = run_trial(self._config, trial)
        answers = [answer.token_ids for answer in outcome.generation.answers]
        if options.dump and outcome.stages:
            stages = replace(outcome.stages, answers=answers, max_tokens=options.max_tokens)
            stages.write(Path(options.dump))

        against = options.compare or ("transformers" if self._transformers else "the plain path")
        self._say(f"{self._model.name} in {outcome.precision}, against {against}:\n")
        checks = [self._layers_agree(outcome), self._generations_agree(outcome)]
        if options.compare:
            checks.append(self._answers_agree(answers, reference, outcome.precision))
        self._say(f"\nThis run {'agrees with' if all(checks) else 'DIFFERS from'} {against}.")
        return all(checks)

    def _reference_stages(self, sample: Sample) -> Stages:
        if not self._options.compare:
            return (self._transformers or self._plain).stages(sample)
        stages = Stages.read(Path(self._options.compare))
        if stages.sample != sample:
            raise StartupError(f"{self._options.compare} was made from other prompts or tokens")
        config = self._checkpoint.config
        last = stages.outputs.get(layer_name(config.num_layers - 1))
        has_more_layers = layer_name(config.num_layers) in stages.outputs
        widths = last is not None and (last.shape[1], stages.outputs[LOGITS].shape[1])
        if has_more_layers or widths != (config.hidden_size, config.vocab_size):
            raise StartupError(f"{self._options.compare} is from a model of another shape")
        return stages

    def _layers_agree(self, outcome: Outcome) -> bool:
        self._say("\n".join(report.stage_table(outcome.differences)) + "\n")
        first = next((each for each in outcome.differences if not each.is_explained), None)
        if first:
            self._say("\n".join(report.first_difference(first)) + "\n")
        return first is None

    def _generations_agree(self, outcome: Outcome) -> bool:
        generation = outcome.generation
        for number, answer in enumerate(generation.answers, start=1):
            if answer.failure:
                self._say(f"Answer {number} failed: {answer.failure.name}")
                return False
            self._say(f"Answer {number}: {self._vocabulary.decode(answer.token_ids)!r}")

        # A diffusion model's class has a loop of its own, whose steps cannot be matched with ours.
        if self._transformers and self._model.loop == "jacobi":
            name, steps = (
                "transformers",
                self._transformers.replay(self._prompts, generation.answers),
            )
            agreement = Agreement.of(steps, NO_MASK, outcome.precision)
        else:
            name, steps = "the plain path", self._plain.replay(generation)
            agreement = Agreement.of(steps, self._mask_id, outcome.precision)
        self._say(report.agreement_line(agreement, name))
        return agreement.is_explained

    def _answers_agree(self, answers: list[list[int]], other: Stages, precision: str) -> bool:
        """Only float32 promises the same tokens on another machine. The shorter limit counts."""
        limit = min(self._options.max_tokens, other.max_tokens)
        pairs = zip(answers, other.answers, strict=True)
        same = sum(ours[:limit] == theirs[:limit] for ours, theirs in pairs)
        self._say(f"{same} of {len(answers)} answers equal the other run's.")
        return same == len(answers) or {precision, other.precision} != {"float32"}


def _check_options(config: ShardConfig, options: VerifyOptions) -> None:
    if config.options.engine != "native":
        raise StartupError("only --engine native can be verified")
    if options.compare and options.reference != "plain":
        raise StartupError("--compare takes the place of --reference; give one of them")
    if config.options.trust_remote_code and options.reference != "transformers":
        raise StartupError("--trust-remote-code applies only to --reference transformers")
    if (
        options.dump
        and options.compare
        and Path(options.dump).resolve() == Path(options.compare).resolve()
    ):
        raise StartupError("--dump would overwrite the file of --compare")
    if options.dump and not Path(options.dump).absolute().parent.is_dir():
        raise StartupError(f"cannot write {options.dump}: its folder does not exist")
