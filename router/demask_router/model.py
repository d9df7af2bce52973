from dataclasses import dataclass

from demask.errors import invalid
from demask.v1 import inference_pb2
from demask_router.tokenizer import ModelTokenizer


@dataclass(frozen=True)
class Model:
    """The model as a router knows it, which it learns from its shards."""

    info: inference_pb2.ModelInfo
    fingerprint: str
    tokenizer: ModelTokenizer | None
    # Every name that a shard has given the model still works. A copy of the checkpoint in another
    # folder has another name, and must not lock callers out.
    names: frozenset[str]

    def tokenizer_for(self, field: str) -> ModelTokenizer:
        if self.tokenizer is None:
            raise invalid(
                f"{field} needs a tokenizer, "
                f"and {self.info.name} has none: it serves token ids only",
                "prompt",
            )
        return self.tokenizer
