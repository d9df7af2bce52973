"""The tables that give attention its sense of position."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from demask_shard.models.config import QueryScaling, RotaryScaling
from demask_shard.models.specs import AttentionSpec, RotarySpec


class PositionTables(NamedTuple):
    """All layers of one spec share them."""

    rotary: Tensor
    query_scales: Tensor | None


def position_tables(spec: AttentionSpec, device: torch.device) -> PositionTables:
    scales = None
    if spec.query_scaling:
        scales = _query_scales(spec.query_scaling, spec.rotary.max_positions).to(device)
    return PositionTables(rotary_table(spec.rotary).to(device), scales)


def rotary_table(spec: RotarySpec) -> Tensor:
    """[positions, 2, pairs] cosines and sines.

    They are rounded in float32 as the models' own code rounds them.
    """
    exponents = torch.arange(0, spec.channels, 2).float() / spec.channels
    frequencies = 1.0 / spec.theta**exponents
    if spec.turning_pairs is not None:
        frequencies[spec.turning_pairs :] = 0
    if spec.scaling:
        share = _slowed_share(frequencies, spec, spec.scaling)
        frequencies = frequencies / spec.scaling.factor * share + frequencies * (1 - share)
    angles = torch.outer(torch.arange(spec.max_positions).float(), frequencies)
    table = torch.stack([angles.cos(), angles.sin()], dim=1)
    return table * spec.scaling.attention_factor if spec.scaling else table


def _query_scales(scaling: QueryScaling, max_positions: int) -> Tensor:
    """What the queries of each position are multiplied by, [positions]."""
    periods = torch.arange(max_positions) // scaling.period
    return 1 + scaling.beta * periods.float().log1p()


def _slowed_share(frequencies: Tensor, spec: RotarySpec, scaling: RotaryScaling) -> Tensor:
    """For each pair, 1 if the scaling's factor applies to it in full, and 0 if not at all."""
    if scaling.rope_type == "linear":
        return torch.ones_like(frequencies)
    if scaling.rope_type == "llama3":
        turns = scaling.original_positions * frequencies / (2 * math.pi)
        share = (scaling.fast_turns - turns) / (scaling.fast_turns - scaling.slow_turns)
        return share.clamp(0, 1)

    # YaRN's ramp is linear in the pair's number, where Llama 3's is linear in its turns.
    def pair_with(turns: float) -> float:
        wavelength = scaling.original_positions / turns
        return spec.channels * math.log(wavelength / (2 * math.pi)) / (2 * math.log(spec.theta))

    first, last = pair_with(scaling.fast_turns), pair_with(scaling.slow_turns)
    if scaling.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, spec.channels - 1)
    ramp_length = (last - first) or 0.001
    return ((torch.arange(len(frequencies)) - first) / ramp_length).clamp(0, 1)
