"""What new weights must agree with."""

from dataclasses import dataclass, fields

import torch

from demask_common.errors import StartupError
from demask_shard.models.loading.checkpoint import Checkpoint
from demask_shard.models.loading.vocabulary import Vocabulary


@dataclass(frozen=True)
class Served:
    """The model as the ranks loaded it. Its own folder may have changed since."""

    checkpoint: Checkpoint
    token_ids: dict[str, int]
    chat_template: str | None
    dtype: torch.dtype
    row_scaled: frozenset[str]  # as in LoadedModel

    def check_description(self, other: Checkpoint) -> None:
        """An update changes nothing but weights, so it must not bring other changes."""
        ours = self.checkpoint
        pairs: dict[str, tuple[object, object]] = {
            "model_type": (other.family.name, ours.family.name),
            "quantization": (other.fp8_scheme, ours.fp8_scheme),
        }
        for field in fields(ours.config):
            if field.name != "tied_head":  # The tensors settle that.
                pairs[field.name] = (
                    getattr(other.config, field.name),
                    getattr(ours.config, field.name),
                )
        if key := ours.family.block_length_key:
            pairs[key] = (other.block_length or ours.block_length, ours.block_length)
        for name, (new, old) in pairs.items():
            if new != old:
                raise _needs_new_shard(f"its config gives {name} as {new}, and not {old}")

        vocabulary = Vocabulary(other)
        if vocabulary.has_tokenizer and vocabulary.token_ids() != self.token_ids:
            raise _needs_new_shard("its tokenizer has other tokens")
        if vocabulary.chat_template not in (None, self.chat_template):
            raise _needs_new_shard("it has another chat template")


def _needs_new_shard(difference: str) -> StartupError:
    return StartupError(f"{difference}. An update changes only weights; this needs a new shard")
