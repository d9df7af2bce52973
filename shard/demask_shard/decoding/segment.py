"""What a request asks of one forward."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

Bias = dict[int, float]  # by token id, the amount added to its logit


@dataclass(slots=True)
class Segment:
    """A run of positions whose KV is written to the request's pages. Mappings are keyed by position."""

    start: int
    token_ids: list[int]
    rows: Sequence[int] = ()  # the positions that need a prediction; none in a prefill
    temperature: float = 0.0
    seed: int = 0
    noise_step: int = 0
    biases: Mapping[int, Bias] = field(default_factory=dict)
    mixes: dict[int, float] = field(default_factory=dict)  # the input token's share in a blend with the mask
    smoothing: dict[int, float] = field(default_factory=dict)  # the weight of the position's kept vector
    keeps: bool = False  # whether each row's expected embedding is kept for later steps
