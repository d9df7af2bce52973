"""Tiles are tuned on an H100, and fitted to the card at hand."""

from functools import cache
from typing import NamedTuple

import torch

INTERPRETED = (132, 227 << 10)  # Triton's interpreter takes the paths that an H100 would


class Tile(NamedTuple):
    """The share of one matrix product that a program computes."""

    tokens: int
    outputs: int
    inputs: int  # channels per round of its loop
    warps: int
    stages: int


@cache
def _resources(device: torch.device) -> tuple[int, int]:
    if device.type != "cuda":
        return INTERPRETED
    card = torch.cuda.get_device_properties(device)
    return card.multi_processor_count, card.shared_memory_per_block_optin  # type: ignore[attr-defined]


def multiprocessors(device: torch.device) -> int:
    return _resources(device)[0]


def stages_that_fit(stages: int, stage_bytes: int, device: torch.device) -> int:
    """How deep a pipeline the card's shared memory allows, up to `stages`."""
    return max(1, min(stages, _resources(device)[1] // stage_bytes))
