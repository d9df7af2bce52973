from demask_common.settings import Settings
from demask_shard.decoding.loops.masked import MaskedLoop
from demask_shard.decoding.rules import RULES
from demask_shard.decoding.traits import Traits
from demask_shard.step.segments import Segment, Visibility


class BlockDiffusion(MaskedLoop):
    """For block-causal models.

    Blocks lie on a grid from position 0, and the KV of a finished one is exact.

    A block's first step also forwards whatever lacks final KV before it: the last of the prompt, or
    the block just finished. So neither costs a step of its own.
    """

    # `cache` is accepted because exact KV gives the tokens that each of its values asks for.
    reads = ("temperature", "seed", "block_length", "rule", "early_stop", "cache")
    rules = tuple(RULES)
    default_max_tokens = 1024
    whole_blocks = True
    exact_cache = True

    def __init__(
        self, prompt: list[int], max_tokens: int, settings: Settings, traits: Traits
    ) -> None:
        super().__init__(prompt, max_tokens, settings, traits)
        self.visibility = Visibility(settings.block_length)

    @staticmethod
    def largest_offer(context_length: int, max_block_length: int) -> int:
        return min(context_length, 2 * max_block_length)

    def on_launch(self) -> None:
        if self.cached < self.block_start:
            self.mark_cached(self.block_start)
            self._renew_offer()

    def _next_segments(self) -> list[Segment]:
        return [self._segment(self.cached, self.block_end)]

    def _final_length(self) -> int:
        return self.block_start
