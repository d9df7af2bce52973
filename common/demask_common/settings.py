from dataclasses import dataclass

from demask_common.options import option

MAX_BLOCK_LENGTH = 1024


@dataclass(frozen=True, kw_only=True)
class Settings:
    """How one request is decoded: the fields of the Decoding message, with their ranges. Presets start from these."""

    temperature: float = option(0.0, "0 is greedy.", low=0, high=100)
    seed: int = option(0, "Makes sampling repeatable.", low=-(2**63), high=2**63 - 1)
    block_length: int = option(32, "Positions denoised together.", low=1, high=MAX_BLOCK_LENGTH)
    rule: str = option("threshold", "Which positions get a token at each step.")
    threshold: float = option(0.9, "The confidence at which a position is unmasked.", low=0, high=1)
    steps: int = option(32, "Steps per block, under the fixed rule.", low=1, high=MAX_BLOCK_LENGTH)
    early_stop: bool = option(True, "Stop decoding after the block that holds a stop id.")
