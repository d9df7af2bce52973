"""A model as a router knows it, which it learns from its shards."""

from dataclasses import dataclass

from demask.errors import unsupported
from demask.v1 import inference_pb2, shard_pb2
from demask_router.structure.compiler import Compiler
from demask_router.tokenizer import ModelTokenizer


@dataclass(eq=False)
class Model:
    """One set of weights, with its tokenizer. A stream can move between any of its shards."""

    info: inference_pb2.ModelInfo
    fingerprint: str
    tokenizer: ModelTokenizer | None
    compiler: Compiler
    # A name that a shard has given the model works until another model takes it. A copy of the
    # checkpoint in another folder has another name, and must not lock callers out.
    names: set[str]
    has_served_name: bool
    served_since: float  # on the monotonic clock
    base_fingerprint: str = ""  # An update of the weights leaves it as it is.

    def takes(self, description: shard_pb2.DescribeResponse) -> bool:
        """Whether the shard belongs to this model.

        Operators choose names to tell shards apart, such as two presets over the same weights.
        """
        if description.fingerprint != self.fingerprint:
            return False
        if self.has_served_name or description.has_served_name:
            return description.model.name in self.names
        return True

    def tokenizer_for(self, purpose: str, field: str) -> ModelTokenizer:
        if self.tokenizer is None:
            raise unsupported(
                f"{purpose} needs a tokenizer, "
                f"and {self.info.name} has none: it serves token ids only",
                field,
            )
        return self.tokenizer
