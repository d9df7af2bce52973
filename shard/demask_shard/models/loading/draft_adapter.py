"""The LoRA adapter that a checkpoint may hold for the drafts of self-speculation.

It changes how many guesses are right and never an answer, so it is no part of a fingerprint.
"""

import math
from typing import NamedTuple

from torch import Tensor

from demask_common.errors import StartupError
from demask_shard.models.loading.checkpoint import Checkpoint
from demask_shard.models.loading.config_reader import ConfigReader
from demask_shard.models.loading.files import FLOATS, SavedTensor, WeightsFile
from demask_shard.models.loading.layout import Layout


class LowRank(NamedTuple):
    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank], with the adapter's scale multiplied in


def read_draft_adapter(checkpoint: Checkpoint, layout: Layout) -> list[LowRank] | None:
    """What it adds to each layer's attention output, or None if the checkpoint has no adapter."""
    folder = checkpoint.family.draft_adapter_folder
    if folder is None:
        return None
    config_file = f"{folder}/adapter_config.json"
    weights_file = f"{folder}/adapter_model.safetensors"
    checkpoint.fetch([config_file, weights_file])
    if not checkpoint.has(weights_file):
        return None

    config = ConfigReader(checkpoint.read_json(config_file), file=config_file)
    config.expect("peft_type", "LORA")
    config.refuse("use_dora", "fan_in_fan_out", "rank_pattern", "alpha_pattern")
    rank = config.count("r")
    divisor = math.sqrt(rank) if config.get("use_rslora", bool, False) else rank
    scale = config.get("lora_alpha", float) / divisor

    unread = dict(WeightsFile(checkpoint.folder / weights_file).tensors)
    additions = []
    for layer in layout.layers:
        outputs, inputs = layer.attention.output.shape
        prefix = "base_model.model." + layer.attention.output.name.removesuffix(".weight")
        down = _take(unread, f"{prefix}.lora_A.weight", (rank, inputs))
        up = _take(unread, f"{prefix}.lora_B.weight", (outputs, rank))
        additions.append(LowRank(down, up.float() * scale))
    if unread:
        raise StartupError(
            f"{weights_file} has tensors that are not supported, such as {min(unread)}"
        )
    return additions


def _take(unread: dict[str, SavedTensor], name: str, shape: tuple[int, int]) -> Tensor:
    saved = unread.pop(name, None)
    if saved is None or saved.shape != shape or saved.dtype not in FLOATS:
        raise StartupError(f"the draft adapter needs {name}, as floats of shape {list(shape)}")
    return saved.read(range(shape[0]))
