"""The reference that transformers gives: its own class, or the one in the checkpoint's code."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from demask_common.errors import StartupError
from demask_shard.models.loading.checkpoint import Checkpoint
from demask_shard.scheduling.messages import Update
from demask_shard.server.options import ShardOptions
from demask_shard.verifying.differences import Predictions
from demask_shard.verifying.samples import Sample
from demask_shard.verifying.stages import EMBEDDING, LOGITS, Stages, layer_name


class TransformersReference:
    """It holds the whole model in float32 on the CPU."""

    def __init__(self, checkpoint: Checkpoint, options: ShardOptions) -> None:
        if options.load_format == "random":
            raise StartupError("--reference transformers cannot go with --load-format random")
        config = checkpoint.read_json("config.json")
        is_known = config.get("model_type") in transformers.CONFIG_MAPPING
        if not (is_known or options.trust_remote_code):
            raise StartupError(
                f"transformers has no class for {checkpoint.name}. "
                "To run the checkpoint's own code, pass --trust-remote-code"
            )
        own_classes = config.get("auto_map") or {}
        # Dream's and Nemotron's code offers only AutoModel, which has the head too.
        is_bare = checkpoint.config.gemma or (
            own_classes and "AutoModelForCausalLM" not in own_classes
        )
        kind: Any = transformers.AutoModel if is_bare else transformers.AutoModelForCausalLM
        with _explaining_failure(f"load {checkpoint.name}"):
            self._model = kind.from_pretrained(
                checkpoint.name if checkpoint.commit else checkpoint.folder,
                revision=checkpoint.commit or "main",
                dtype=torch.float32,
                trust_remote_code=options.trust_remote_code,
                use_safetensors=True,
            ).eval()
            if options.adapter:
                self._model.load_adapter(options.adapter)
        if checkpoint.config.gemma:
            self._model = self._model.encoder
        self._layers = _find_layers(self._model, checkpoint.config.num_layers)
        self._sees_everything = checkpoint.family.loop == "full_attention"

    def stages(self, sample: Sample) -> Stages:
        by_text = [self._outputs_on(text, sample.is_causal) for text in sample.texts]
        outputs = {name: torch.cat([each[name] for each in by_text]) for name in by_text[0]}
        if LOGITS in outputs:
            outputs[LOGITS] = outputs[LOGITS][sample.logit_rows()]
        return Stages(sample, outputs)

    def replay(
        self, prompts: Sequence[list[int]], answers: Sequence[Update]
    ) -> Iterator[tuple[Predictions, Tensor]]:
        """For a causal model: each answer's tokens, and our logits for their positions."""
        for prompt, answer in zip(prompts, answers, strict=True):
            logits = self._outputs_on(prompt + answer.token_ids, is_causal=True)[LOGITS]
            predictions = Predictions(torch.tensor(answer.token_ids), torch.tensor(answer.logprobs))
            yield predictions, logits[len(prompt) - 1 : -1]

    @torch.no_grad()
    def _outputs_on(self, text: list[int], is_causal: bool) -> dict[str, Tensor]:
        outputs: dict[str, Tensor] = {}

        def keep_input(_: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
            states = arguments[0] if arguments else keywords["hidden_states"]
            outputs[EMBEDDING] = _as_rows(states)

        def keep_output(layer: nn.Module, _: object, output: Any) -> None:
            states = output[0] if isinstance(output, tuple) else output
            outputs[layer_name(self._layers.index(layer))] = _as_rows(states)

        inputs = {"input_ids": torch.tensor([text])}
        if not (is_causal or self._sees_everything):
            # Ones let every position see every other, whether the class adds them or tests them.
            inputs["attention_mask"] = torch.ones(1, 1, len(text), len(text))
        with ExitStack() as hooks, _explaining_failure("run the model"):
            hooks.enter_context(
                self._layers[0].register_forward_pre_hook(keep_input, with_kwargs=True)
            )
            for layer in self._layers:
                hooks.enter_context(layer.register_forward_hook(keep_output))
            result = self._model(**inputs)
        if (logits := getattr(result, "logits", None)) is not None:
            outputs[LOGITS] = _as_rows(logits)
        return outputs


def _as_rows(batch_of_one: Tensor) -> Tensor:
    return batch_of_one.flatten(0, -2).to(torch.float32, copy=True)


def _find_layers(model: nn.Module, count: int) -> list[nn.Module]:
    """Classes name their list of layers differently, so it is found by its length."""
    for name, module in model.named_modules():
        if isinstance(module, nn.ModuleList) and len(module) == count and "vision" not in name:
            return list(module)
    raise StartupError(f"transformers' {type(model).__name__} has no list of {count} layers")


@contextmanager
def _explaining_failure(action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A checkpoint's own code can raise anything.
        version = transformers.__version__
        raise StartupError(f"transformers {version} cannot {action}: {error!r:.600}") from None
