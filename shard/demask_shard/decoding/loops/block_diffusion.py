from demask_shard.decoding.loops.masked import MaskedLoop
from demask_shard.decoding.predictions import Predictions
from demask_shard.decoding.rules import RULES
from demask_shard.decoding.segment import Segment


class BlockDiffusion(MaskedLoop):
    """For block-causal models. Blocks lie on a grid from position 0, and the KV of a finished one is exact.

    A block's first step also forwards whatever lacks final KV before it: the last of the prompt, or the block just
    finished. So neither costs a forward of its own.
    """

    # As the KV is exact, these are the tokens that every value of `cache` asks for.
    reads = ("temperature", "seed", "block_length", "rule", "early_stop", "cache")
    rules = tuple(RULES)
    default_max_tokens = 1024
    whole_blocks = True
    exact_cache = True

    @staticmethod
    def longest_segment(context_length: int, max_block_length: int) -> int:
        return min(context_length, 2 * max_block_length)

    @property
    def prefilling(self) -> bool:
        return self._start - self.cached > self.settings.block_length

    @property
    def smallest_segment(self) -> int:
        return self.settings.block_length if self.prefilling else self._end - self.cached

    def next_segment(self, budget: int) -> Segment:
        first, block_length = self.cached, self.settings.block_length
        if self._end - first > budget:
            return Segment(first, self.canvas[first : first + budget - budget % block_length])
        return self._denoising_segment(first, self._end)

    def advance(self, segment: Segment, predictions: Predictions) -> list[int]:
        self.cached = min(self._start, segment.start + len(segment.token_ids))
        return self._apply_rule(predictions, self.settings.threshold) if segment.rows else []
