from collections.abc import Hashable

from demask_common.settings import Settings
from demask_shard.decoding.loops.seeding import SeedingLoop
from demask_shard.decoding.rules.rule import Rule
from demask_shard.decoding.rules.sub_blocks import SubBlockThreshold
from demask_shard.decoding.traits import Traits
from demask_shard.step.segments import Segment, Visibility


class SubBlock(SeedingLoop):
    """Fast-dLLM v2's loop: block diffusion in which each row scores the next position.

    No row of a block scores its first position, so that takes a seed. The rest is filled one
    sub-block after another.
    """

    reads = (
        "temperature",
        "seed",
        "block_length",
        "sub_block_length",
        "rule",
        "early_stop",
        "cache",
    )
    rules = ("threshold",)
    whole_blocks = True

    def __init__(
        self, prompt: list[int], max_tokens: int, settings: Settings, traits: Traits
    ) -> None:
        super().__init__(prompt, max_tokens, settings, traits)
        self.visibility = Visibility(settings.block_length)

    @staticmethod
    def largest_offer(context_length: int, max_block_length: int) -> int:
        return min(context_length, 2 * max_block_length)

    @property
    def cohort_key(self) -> Hashable:
        return super().cohort_key, self.settings.sub_block_length

    def _choose_rule(self) -> Rule:
        return SubBlockThreshold(self.settings.sub_block_length)

    def _next_segments(self) -> list[Segment]:
        if self.needs_seed:
            return self._before_block()
        return [self._segment(self.cached, self.block_end)]
