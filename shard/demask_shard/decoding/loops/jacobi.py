from collections.abc import Hashable, Sequence
from typing import ClassVar, Self

import numpy as np

from demask_common.settings import Settings
from demask_shard.decoding.cohort import Ask, Cohort, Commit, LoopByLoopCohort
from demask_shard.decoding.loops.loop import Loop
from demask_shard.decoding.matcher import Matcher
from demask_shard.decoding.predictions import Predictions
from demask_shard.decoding.traits import Traits
from demask_shard.step.controls import Controls
from demask_shard.step.noise import noise_keys
from demask_shard.step.rows import Bitmask, HostRows, Summaries, greedy_rows
from demask_shard.step.segments import Segment, Visibility


class Jacobi(Loop):
    """For causal models, where the row of one position predicts the next.

    A step forwards the last accepted token and a guess at the rest of a block. A prediction is
    accepted if every guess before it was right. Noise does not depend on the step, so the answer is
    exactly that of token-by-token decoding.

    Under a grammar, a position takes its candidate if that is valid, and otherwise the best allowed
    token. After the first rejection, every step has one more row for that second choice.
    """

    reads: ClassVar[tuple[str, ...]] = ("temperature", "seed", "block_length")
    rules = ()
    default_max_tokens = 1024
    exact_cache = True

    def __init__(
        self, prompt: list[int], max_tokens: int, settings: Settings, traits: Traits
    ) -> None:
        super().__init__(prompt, max_tokens, settings, traits)
        self.visibility = Visibility(block_length=1)
        self._text = list(prompt)  # the prompt and the accepted tokens
        # It tells where the text last went on after a pair of tokens.
        self._after_pair: dict[tuple[int, int], int] = {}
        self._indexed = 2  # The positions below this are in `_after_pair`.
        self._is_strict = False  # whether the grammar has rejected a token
        self._guess(unaccepted=[])

    @staticmethod
    def largest_offer(context_length: int, max_block_length: int) -> int:
        return min(context_length, max_block_length)

    @property
    def cohort_key(self) -> Hashable:
        return None

    @classmethod
    def form_cohort(cls, loops: Sequence[Self], first_tokens: Sequence[int]) -> Cohort:
        pairs = zip(loops, first_tokens, strict=True)
        return LoopByLoopCohort([loop.ask(first_token) for loop, first_token in pairs])

    @property
    def finished(self) -> bool:
        return len(self._text) == self.length

    def draft(self) -> list[int]:
        return self._guesses

    def ask(self, first_token: int) -> Ask:
        return Ask(self._rows(first_token), self.accept, self._controls(), self._bitmask())

    def _rows(self, first_token: int) -> HostRows:
        """The last accepted token and every guess, and then any row for `_bitmask`."""
        positions = np.arange(self._final_length(), self.positions_needed)
        if self._is_strict:
            positions = np.append(positions, positions[0])
        return greedy_rows(positions - self.cached + first_token)._replace(
            temperatures=np.full(len(positions), self.settings.temperature, np.float32),
            noise_keys=noise_keys(self.settings.seed, positions, 0),
        )

    def _controls(self) -> list[Controls]:
        """Each row counts the guesses before it, since it is only taken if they were right."""
        if self.steering is None:
            return []
        accepted = len(self._text)
        tally = self._tally(self.canvas[:accepted], accepted, upcoming=self._guesses)
        tokens_to_go = self.answer_start + self.steering.min_tokens - accepted
        tables = [tally.adjustments(may_stop=tokens_to_go <= 0)]
        for count, guess in enumerate(self._guesses, 1):
            tally.add(guess)
            tables.append(tally.adjustments(may_stop=tokens_to_go <= count))
        if self._is_strict:
            tables.append(tables[0])
        return [
            self.steering.controls(slice(row, row + 1), table) for row, table in enumerate(tables)
        ]

    def _bitmask(self) -> Bitmask | None:
        """The bitmask for its extra last row, once the grammar has rejected a token."""
        return self.matcher.bitmask() if self.matcher and self._is_strict else None

    def accept(self, summaries: Summaries) -> Commit:
        predictions = Predictions.gather(summaries, np.arange(len(summaries)))
        candidates, logprobs = predictions.candidate.tolist(), predictions.logprob
        count = 1
        while count <= len(self._guesses) and self._guesses[count - 1] == candidates[count - 1]:
            count += 1
        rows = slice(count)
        if self.matcher:
            rows = self._valid_rows(self.matcher, candidates, count)
        token_ids = candidates[rows]
        count = len(token_ids)
        commit = Commit(token_ids, logprobs[rows], fixed_at=np.full(count, self.steps, np.int32))
        if self.steering and self.steering.top_logprobs:
            tops = [self.steering.top_of(summary) for summary in summaries[rows]]
            commit = commit._replace(top_logprobs=tops)
        self.steps += 1

        self.canvas[len(self._text) : len(self._text) + count] = commit.token_ids
        self._text += commit.token_ids
        self.mark_cached(self._final_length())
        self._guess(unaccepted=candidates[count : len(self._guesses) + 1])
        return commit

    def _valid_rows(self, matcher: Matcher, candidates: list[int], verified: int) -> slice:
        """The rows whose candidates are taken, out of the first `verified` and the last."""
        valid = matcher.consume(candidates[:verified])
        if valid == 0 and self._is_strict:
            matcher.consume_allowed(candidates[-1])
            return slice(-1, None)
        if valid < verified:
            self._is_strict = True
        return slice(valid)

    def _next_segments(self) -> list[Segment]:
        return [self._segment(self.cached, self.positions_needed)]

    def _final_length(self) -> int:
        # The last token's row predicts the next, so a decoding step reads it.
        return len(self._text) - 1

    def _guess(self, unaccepted: list[int]) -> None:
        """Copies what followed the last two tokens earlier in the text.

        Failing that, it reuses unaccepted predictions.
        """
        text = self._text
        end = len(text)
        for position in range(self._indexed, end):
            self._after_pair[text[position - 2], text[position - 1]] = position
        self._indexed = max(self._indexed, end)

        count = max(0, min(self.settings.block_length, self.length - end) - 1)
        earlier = self._after_pair.get((text[end - 2], text[end - 1]))
        if earlier:
            pattern = text[earlier : earlier + count]
        elif unaccepted:
            pattern = unaccepted
        else:
            pattern = text[-1:]
        self._guesses = [pattern[index % len(pattern)] for index in range(count)]
        self.positions_needed = end + count
        self.canvas[end : end + count] = self._guesses
