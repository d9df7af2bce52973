from dataclasses import dataclass

from demask_common.options import option

MAX_BLOCK_LENGTH = 1024
NO_CACHE = ("none", "")  # the second is dInfer's spelling
CACHE_SETTINGS = ("prefix_look", "after_look", "warmup_steps")
INT32_MAX = 2**31 - 1


@dataclass(frozen=True, kw_only=True)
class Settings:
    """How one request is decoded: the fields of the Decoding message, with their ranges. Presets start from these."""

    temperature: float = option(0.0, "0 is greedy.", low=0, high=100)
    seed: int = option(0, "Makes sampling repeatable.", low=-(2**63), high=2**63 - 1)
    block_length: int = option(32, "Positions denoised together.", low=1, high=MAX_BLOCK_LENGTH)
    rule: str = option("threshold", "threshold, credit, hierarchy, fixed, soft or joint.")
    threshold: float = option(0.9, "The confidence at which a position is unmasked.", low=0, high=1)
    steps: int = option(32, "Steps per block, under the fixed rule.", low=1, high=MAX_BLOCK_LENGTH)
    early_stop: bool = option(True, "Stop decoding after the block that holds a stop id.")
    low_threshold: float = option(0.6, "Hierarchy: the bar for the best of a run of masks.", low=0, high=1)
    edit_threshold: float = option(0.0, "Joint: the confidence at which a token is replaced.", low=0, high=1)
    max_post_edit_steps: int = option(16, "Joint: most steps after a block's last mask.", low=0, high=1024)
    penalty_lambda: float = option(0.0, "Joint: lowers the logit of repeating the left neighbour.", low=0, high=100)
    cache: str = option("prefix", "Full attention: which KV is reused.", choices=("prefix", "dual", *NO_CACHE))
    prefix_look: int = option(0, "With a cache: positions forwarded before the block.", low=0, high=INT32_MAX)
    after_look: int = option(0, "With the dual cache: positions forwarded after the block.", low=0, high=INT32_MAX)
    warmup_steps: int = option(0, "With a cache: a request's first steps that go without.", low=0, high=INT32_MAX)
    cont_weight: float = option(0.0, "Full attention: the strength of smoothing; 0 is off.", low=0, high=1)
