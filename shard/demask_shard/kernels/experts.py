"""How tokens are assigned to experts, and what the experts return."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class RoutingRule:
    """A family's router, and which experts this rank holds.

    A shared feed-forward of n times an expert's width equals n experts that every token takes with
    weight 1. They are stored after the routed experts, and run in the same products.
    """

    top_k: int
    sigmoid: bool  # If false, scores are a softmax over all experts.
    groups: int  # runs of consecutive experts, each scored by its two best
    top_groups: int
    normalize: bool  # whether the chosen scores are divided by their sum
    scale: float
    num_shared: int
    held: range  # the routed experts whose weights are here
    # If these are not 0, each run of `pool_tokens` tokens chooses among `pool_size` experts alone:
    # those to which any of its tokens gives the highest biased scores. Segments must be whole runs.
    pool_size: int = 0
    pool_tokens: int = 0
    softmax_temperature: float = 1.0  # It divides the logits before a softmax.

    def __post_init__(self) -> None:
        assert self.softmax_temperature == 1 or not self.sigmoid

    def mean_load(self, logits: Tensor) -> float:
        """The tokens per routed expert of a step with these [T, E] logits, on whichever rank."""
        tokens, experts = logits.shape
        return tokens * self.top_k / experts


class Routing(NamedTuple):
    """The work of each held expert.

    A token has C = top_k + num_shared choices. *Pair* t * C + c stands for choice c of token t.
    """

    weights: Tensor  # [T, C] float32; 0 for a choice that is not computed here
    pairs: Tensor  # [held, T] each expert's pairs, in no particular order
    counts: Tensor  # [held] how many pairs each expert has
    mean_load: float  # It is known before the step runs, and chooses the products' tiles.


class ExpertOutputs(NamedTuple):
    """What each token's experts returned. The next norm adds them up as it reads them."""

    results: Tensor  # [T, C, D]; undefined where the weight is 0
    weights: Tensor  # [T, C] float32
