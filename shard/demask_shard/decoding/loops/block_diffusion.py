from demask_common.settings import Settings
from demask_shard.decoding.block import Block
from demask_shard.decoding.loops.loop import Loop
from demask_shard.decoding.rules import RULES
from demask_shard.decoding.segment import Predictions, Segment


class BlockDiffusion(Loop):
    """For block-causal models. Blocks lie on a grid from position 0, and the KV of a finished one is exact.

    A block's first step also forwards whatever lacks final KV before it: the last of the prompt, or the block just
    finished. So neither costs a forward of its own.
    """

    reads = ("temperature", "seed", "block_length", "rule", "early_stop")
    rules = tuple(RULES)
    default_max_tokens = 1024
    whole_blocks = True

    def __init__(self, prompt: list[int], max_tokens: int, settings: Settings, mask_id: int) -> None:
        super().__init__(prompt, max_tokens, settings, mask_id)
        self._cached = 0  # positions below this have their final KV
        self._open_block(len(prompt) - len(prompt) % settings.block_length)

    def _open_block(self, start: int) -> None:
        self._start, self._end = start, min(start + self.settings.block_length, self.length)
        writable = range(max(start, self.prompt_length), self._end)
        block = Block(self.canvas, range(start, self._end), writable, self.mask_id)
        self._rule = RULES[self.settings.rule](block, self.settings)

    @staticmethod
    def longest_segment(context_length: int, max_block_length: int) -> int:
        return min(context_length, 2 * max_block_length)

    @property
    def prefilling(self) -> bool:
        return self._start - self._cached > self.settings.block_length

    @property
    def smallest_segment(self) -> int:
        return self.settings.block_length if self.prefilling else self._end - self._cached

    @property
    def finished(self) -> bool:
        return self._start == self.length

    def next_segment(self, budget: int) -> Segment:
        settings, first, rule = self.settings, self._cached, self._rule
        if self._end - first > budget:
            count = budget - budget % settings.block_length
            return Segment(first, self.canvas[first : first + count], settings.block_length)
        return Segment(
            first,
            self.canvas[first : self._end],
            settings.block_length,
            rule.rows(),
            settings.temperature,
            settings.seed,
            rule.step,
        )

    def advance(self, segment: Segment, predictions: Predictions) -> list[int]:
        self._cached = min(self._start, segment.start + len(segment.token_ids))
        if not segment.rows:
            return []
        self._rule.apply(predictions, self.settings.threshold)
        if not self._rule.finished:
            return []
        tokens = self._rule.block.tokens()
        self._open_block(self._end)
        return tokens

    def draft(self) -> list[int]:
        return self._rule.block.tokens()
