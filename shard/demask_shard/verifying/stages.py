"""The tensors that pass between a model's stages on a sample, and the file that keeps them."""

import json
from dataclasses import dataclass, field
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from demask_common.errors import StartupError
from demask_shard.verifying.samples import Sample

EMBEDDING = "embedding"
LOGITS = "logits"
FORMAT = "demask verify 1"


def layer_name(number: int) -> str:
    return f"layer {number}"


@dataclass
class Stages:
    sample: Sample
    # The output of each stage, as float32 on the CPU: [tokens, D], and [rows, vocabulary] logits.
    outputs: dict[str, Tensor]
    precision: str = "float32"  # a key of TOLERANCES
    answers: list[list[int]] = field(default_factory=list)
    max_tokens: int = 0  # the limit of those answers

    def write(self, path: Path) -> None:
        details = self.sample._asdict()
        details |= {name: getattr(self, name) for name in ("precision", "answers", "max_tokens")}
        metadata = {"format": FORMAT, "details": json.dumps(details)}
        try:
            path.write_bytes(save(self.outputs, metadata))
        except OSError as error:
            raise StartupError(f"cannot write {path}: {error.strerror}") from None

    @classmethod
    def read(cls, path: Path) -> "Stages":
        try:
            with safe_open(path, framework="pt") as file:
                metadata = file.metadata() or {}
                if metadata.get("format") != FORMAT:
                    raise StartupError(f"{path} was not written by `demask verify --dump`")
                outputs = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        except (OSError, SafetensorError) as error:
            raise StartupError(f"cannot read {path}: {error}") from None
        details = json.loads(metadata["details"])
        sample = Sample(details.pop("texts"), details.pop("is_causal"))
        return cls(sample, outputs, **details)
