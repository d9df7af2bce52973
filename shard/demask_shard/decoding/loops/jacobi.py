from demask_common.settings import Settings
from demask_shard.decoding.loops.loop import Loop
from demask_shard.decoding.predictions import Predictions
from demask_shard.decoding.segment import Segment


class Jacobi(Loop):
    """For causal models, where the row of one position predicts the next.

    A step forwards the last accepted token and a guess at the rest of a block. A prediction is accepted if every guess
    before it was right. Noise does not depend on the step, so the answer is exactly that of token-by-token decoding.
    """

    reads = ("temperature", "seed", "block_length")
    rules = ()
    default_max_tokens = 1024
    exact_cache = True

    def __init__(self, prompt: list[int], max_tokens: int, settings: Settings, mask_id: int) -> None:
        super().__init__(prompt, max_tokens, settings, mask_id)
        self._accepted = len(prompt)
        self._after_pair: dict[tuple[int, int], int] = {}  # where the text went on after a pair of tokens, last time
        self._indexed = 2
        self._guess([])

    @staticmethod
    def longest_segment(context_length: int, max_block_length: int) -> int:
        return min(context_length, max_block_length)

    @property
    def attention_block(self) -> int:
        return 1

    @property
    def prefill_length(self) -> int:
        return self.prompt_length - 1

    @property
    def prefilling(self) -> bool:
        return self.cached < self._accepted - 1

    @property
    def smallest_segment(self) -> int:
        return 1 if self.prefilling else 1 + len(self._guesses)

    @property
    def finished(self) -> bool:
        return self._accepted == self.length

    def next_segment(self, budget: int) -> Segment:
        first, last, end = self.cached, self._accepted - 1, self._accepted + len(self._guesses)
        if end - first > budget:
            return Segment(first, self.canvas[first : min(last, first + budget)])
        token_ids = self.canvas[first : self._accepted] + self._guesses
        return Segment(first, token_ids, range(last, end), self.settings.temperature, self.settings.seed)

    def advance(self, segment: Segment, predictions: Predictions) -> list[int]:
        if not segment.rows:
            self.cached += len(segment.token_ids)
            return []
        tokens = [predictions.token[position] for position in segment.rows]
        count = 1 + next((n for n, guess in enumerate(self._guesses) if guess != tokens[n]), len(self._guesses))
        self.steps += 1
        self.canvas[self._accepted : self._accepted + count] = tokens[:count]
        self._accepted += count
        self.cached = self._accepted - 1
        self._guess(tokens[count:])
        return tokens[:count]

    def logprobs(self, segment: Segment, predictions: Predictions) -> dict[int, float]:
        rows = predictions.in_full().items()
        return {p + 1: row.candidate_logit - row.log_norm for p, row in rows if p + 1 < self._accepted}

    def draft(self) -> list[int]:
        return self._guesses

    def _guess(self, unaccepted: list[int]) -> None:
        """Copies what followed the last two tokens earlier in the text, or else reuses the unaccepted predictions."""
        text, end = self.canvas, self._accepted
        for position in range(self._indexed, end):
            self._after_pair[text[position - 2], text[position - 1]] = position
        self._indexed = max(self._indexed, end)
        count = max(0, min(self.settings.block_length, self.length - end) - 1)
        earlier = self._after_pair.get((text[end - 2], text[end - 1]))
        pattern = text[earlier : min(end, earlier + count)] if earlier else unaccepted or [text[end - 1]]
        self._guesses = [pattern[n % len(pattern)] for n in range(count)]
