"""How tokens are assigned to experts, and the result."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


@dataclass(frozen=True)
class RoutingRule:
    """A family's router, and which experts are held here.

    A shared feed-forward of n times an expert's width is exactly n experts that every token takes with weight 1. They
    are stored after the routed ones and run in the same products.
    """

    top_k: int
    sigmoid: bool  # scores are sigmoids; otherwise a softmax over all experts
    groups: int  # runs of consecutive experts, each scored by its two best
    top_groups: int
    normalize: bool  # the chosen scores are divided by their sum
    scale: float
    num_shared: int
    held: range  # the routed experts whose weights are here


class Routing(NamedTuple):
    """The work of each held expert. A token has C = top_k + num_shared choices; *pair* t * C + c names one."""

    weights: Tensor  # [T, C] float32; 0 for a choice that is not computed here
    pairs: Tensor  # [held, T] each expert's pairs, in no particular order
    counts: Tensor  # [held] how many of them there are
