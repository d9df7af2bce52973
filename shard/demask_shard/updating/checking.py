"""Checks every tensor of an update, so that installing it cannot fail half-way."""

from copy import copy
from pathlib import Path

import torch

from demask_common.errors import StartupError
from demask_shard.models.loading.chunks import Chunk, Contents, hash_chunk
from demask_shard.models.loading.files import WeightsFile
from demask_shard.models.loading.read_ahead import read_chunks
from demask_shard.models.loading.sources import SafetensorsSource
from demask_shard.updating.served import Served


def check_update_file(path: Path, served: Served) -> str:
    """Returns the weights' digest, or raises StartupError for what a start would refuse.

    It also refuses values that are not finite, which is how training usually goes wrong.
    """
    checkpoint = copy(served.checkpoint)
    source = SafetensorsSource(checkpoint, WeightsFile(path).tensors)
    if checkpoint.config.tied_head != served.checkpoint.config.tied_head:
        raise StartupError("its head differs from its embedding, and the shard ties the two")
    has_row_scales = bool(checkpoint.config.moe) and source.expert_without_row_scales() is None
    if has_row_scales != served.has_row_scales:
        raise StartupError("its experts are quantized in another way than those that are served")
    largest = torch.finfo(served.dtype).max

    def inspect(chunk: Chunk, contents: Contents) -> int:
        values = contents.values
        if contents.scales is not None:
            values = values.float() * contents.scales.abs().amax(-1, keepdim=True)
        low, high = map(float, values.aminmax())
        if not -largest <= low <= high <= largest:  # NaN fails every comparison.
            raise StartupError(f"tensor {chunk.name} is not finite in {served.dtype}")
        return hash_chunk(chunk, contents)

    return read_chunks(source.chunks(), inspect=inspect)
