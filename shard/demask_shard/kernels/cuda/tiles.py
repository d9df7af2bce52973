"""Tiles are tuned on an H100, and fitted to the card at hand."""

from functools import cache
from typing import NamedTuple

import torch


class Tile(NamedTuple):
    """The share of one matrix product that a program computes."""

    tokens: int
    outputs: int
    inputs: int  # channels per round of its loop
    warps: int
    stages: int


class Card(NamedTuple):
    multiprocessors: int
    shared_bytes: int  # that one program may use
    has_tma: bool  # the engine that copies whole tiles, from Hopper on


H100 = Card(132, 227 << 10, has_tma=True)


@cache
def card_of(device: torch.device) -> Card:
    if device.type != "cuda":  # Triton's interpreter
        return H100
    card = torch.cuda.get_device_properties(device)
    return Card(card.multi_processor_count, card.shared_memory_per_block_optin, card.major >= 9)  # type: ignore[attr-defined]


def stages_that_fit(stages: int, stage_bytes: int, device: torch.device) -> int:
    """How deep a pipeline the card's shared memory allows, up to `stages`."""
    return max(1, min(stages, card_of(device).shared_bytes // stage_bytes))
