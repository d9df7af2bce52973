"""Checks every tensor of an update, so that installing it cannot fail half-way."""

from copy import copy
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from demask_common.errors import StartupError
from demask_shard.models.loading.chunks import Contents
from demask_shard.models.loading.files import DTYPES, WeightsFile
from demask_shard.models.loading.read_ahead import Span, read_chunks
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
    if differing := source.parts_with_row_scales() ^ served.row_scaled:
        parts = " and ".join(sorted(differing))
        raise StartupError(f"its {parts} are quantized in another way than those that are served")
    return read_chunks(source.chunks(), check=partial(_check_finite, served.dtype))


def _check_finite(dtype: torch.dtype, span: Span, data: Tensor, contents: list[Contents]) -> None:
    first = span[0]
    if not first.scales and _is_finite_in(dtype, data.view(DTYPES[first.saved.dtype])):
        return  # One look at the whole span is quicker than one at each chunk.
    for chunk, each in zip(span, contents, strict=True):
        values = each.values
        if each.scales is not None:
            values = values.float() * each.scales.abs().amax(-1, keepdim=True)
        if not _is_finite_in(dtype, values):
            raise StartupError(f"tensor {chunk.name} is not finite in {dtype}")


def _is_finite_in(dtype: torch.dtype, values: Tensor) -> bool:
    low, high = map(float, values.aminmax())
    largest = torch.finfo(dtype).max
    return -largest <= low <= high <= largest  # NaN fails every comparison.
