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
    names: frozenset[str]  # all that its shards have had for it: a copy in another folder must not lock callers out

    def tokenizer_for(self, field: str) -> ModelTokenizer:
        if self.tokenizer is None:
            raise invalid(f"{field} needs a tokenizer, and {self.info.name} has none: it serves token ids only")
        return self.tokenizer
