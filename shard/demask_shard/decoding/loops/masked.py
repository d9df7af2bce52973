from demask_common.settings import Settings
from demask_shard.decoding.block import Block
from demask_shard.decoding.loops.loop import Loop
from demask_shard.decoding.predictions import Predictions
from demask_shard.decoding.rules import RULES
from demask_shard.decoding.segment import Segment


class MaskedLoop(Loop):
    """What the diffusion loops share: a rule denoises one block after another."""

    def __init__(self, prompt: list[int], max_tokens: int, settings: Settings, mask_id: int) -> None:
        super().__init__(prompt, max_tokens, settings, mask_id)
        self._written: list[int] = []  # the positions that the last step changed
        self._open_block(len(prompt) - (len(prompt) % settings.block_length if self.whole_blocks else 0))

    @property
    def finished(self) -> bool:
        return self._start == self.length

    def logprobs(self, segment: Segment, predictions: Predictions) -> dict[int, float]:
        rows, logprobs = predictions.in_full(), {}
        for position in self._written:
            row, token = rows[position], self.canvas[position]
            bias = segment.biases.get(position, {}).get(token, 0.0)
            logit = row.greedy_logit if token == row.greedy_id else row.candidate_logit - bias
            logprobs[position] = logit - row.log_norm
        return logprobs

    def draft(self) -> list[int]:
        return self._rule.block.tokens()

    def _open_block(self, start: int) -> None:
        self._start, self._end = start, min(start + self.settings.block_length, self.length)
        writable = range(max(start, self.prompt_length), self._end)
        block = Block(self.canvas, range(start, self._end), writable, self.mask_id)
        self._rule = RULES[self.settings.rule](block, self.settings)

    def _denoising_segment(self, first: int, end: int) -> Segment:
        """Forwards [first, end), which covers the block, with all that the rule asks for."""
        rule, settings, token_ids, shares = self._rule, self.settings, self.canvas[first:end], {}
        for position, (token_id, share) in rule.mixes.items():
            token_ids[position - first], shares[position] = token_id, share
        return Segment(
            first, token_ids, rule.rows(), settings.temperature, settings.seed, rule.step, rule.biases, shares
        )

    def _apply_rule(self, predictions: Predictions, threshold: float) -> list[int]:
        """Returns the block's tokens if this finished it."""
        self._written = self._rule.apply(predictions, threshold)
        self.steps += 1
        if not self._rule.finished:
            return []
        tokens = self._rule.block.tokens()
        self._open_block(self._end)
        return tokens
