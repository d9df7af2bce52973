"""One block under DiffusionGemma's entropy-bound sampler.

At each step, the positions with the least entropy keep their samples, and all others get random
tokens again. The result is the last step's likeliest tokens.

Under a grammar the block first runs freely, so one that is valid anyway is unchanged. If its result
is invalid, it is *repaired* from the left. The valid part stays fixed, and each further step fixes
the *frontier*, the first position after that part, with its best allowed token.
"""

import numpy as np
from numpy.typing import NDArray

from demask_common.settings import Settings
from demask_shard.decoding.blocks import Mask
from demask_shard.decoding.cohort import Commit
from demask_shard.decoding.frontier import FORCED_LOGPROB
from demask_shard.decoding.matcher import Matcher
from demask_shard.decoding.predictions import Floats, Ids, Predictions
from demask_shard.decoding.steering import Steering, TopLogprobs
from demask_shard.step.controls import MEASURED
from demask_shard.step.rows import Summaries

REJECTED = -1  # in place of a token id


class NoisyBlock:
    def __init__(
        self,
        settings: Settings,
        matcher: Matcher | None,
        steering: Steering | None,
        answer_columns: int,
    ) -> None:
        """A grammar holds for the first `answer_columns` positions. The others are cut off."""
        length = settings.block_length
        self.steps = 0
        self.is_finished = False
        self.is_under_repair = False
        self.frontier = 0
        # A repair consumes tokens before they are committed, so it first saves the matcher here.
        self.matcher_at_start: Matcher | None = None
        self.tokens = np.full(length, REJECTED, np.int32)  # the likeliest in the last step
        self._logprobs = np.zeros(length)
        self._fixed_at = np.zeros(length, np.int32)
        # On request, the row that gave each token, for its alternatives. Forced tokens have none.
        self._summaries: dict[int, NDArray[np.float32]] = {}
        self._stable_steps = 0  # how many steps in a row have changed no token
        self._settings = settings
        self._matcher = matcher
        self._steering = steering
        self._answer_end = min(length, answer_columns)

    def step(self, summaries: Summaries) -> Ids:
        """Takes a summary for each position, and during a repair one more for the frontier.

        Returns the next step's inputs, with REJECTED where they are to be random.
        """
        length = len(self.tokens)
        predictions = Predictions.gather(summaries, np.arange(len(summaries)))
        summary = predictions.summary()
        likeliest = summary.greedy_id.astype(np.int32)
        logprobs = summary.greedy_logit - summary.log_norm + predictions.greedy_shift()
        entropies = predictions.detail(MEASURED)[:length]

        is_stable = (likeliest[:length] == self.tokens).all()
        self._stable_steps = self._stable_steps + 1 if is_stable else 0
        free = np.arange(self.frontier, length)
        self._write(free, likeliest[free], logprobs[free], summaries[free])
        accepted = np.ones(length, np.bool_)
        accepted[self.frontier :] = _within_bound(
            entropies[self.frontier :], self._settings.entropy_bound
        )

        if self.is_under_repair:
            self._repair(likeliest[-1:], logprobs[-1:], summaries[-1:], accepted)
        elif self._has_settled(entropies):
            self._check_result()
        self.steps += 1

        inputs = np.where(accepted, predictions.candidate[:length], REJECTED)
        inputs[: self.frontier] = self.tokens[: self.frontier]
        return inputs

    def commit(self, first_step: int) -> Commit:
        commit = Commit(self.tokens.tolist(), self._logprobs, self._fixed_at + first_step)
        if self._steering and self._steering.top_logprobs:
            tops: list[TopLogprobs] = [{} for _ in self.tokens]
            for column, summary in self._summaries.items():
                tops[column] = self._steering.top_of(summary)
            return commit._replace(top_logprobs=tops)
        return commit

    def _has_settled(self, entropies: Floats) -> bool:
        settings = self._settings
        is_stable = self._stable_steps >= settings.stability_threshold
        is_confident = entropies.mean() < settings.confidence_threshold
        return bool(is_stable and is_confident) or self.steps + 1 >= settings.max_denoising_steps

    def _check_result(self) -> None:
        if self._matcher is None:
            self.is_finished = True
            return
        self.matcher_at_start = self._matcher.copy()
        self.is_under_repair = True
        self._move_frontier(self._matcher, self._answer_end)

    def _repair(self, allowed: Ids, logprob: Floats, summary: Summaries, accepted: Mask) -> None:
        """The first three are for the frontier's best allowed token, with a leading axis of 1."""
        matcher, column = self._matcher, self.frontier
        assert matcher
        if matcher.consume([int(self.tokens[column])]):
            # The tokens that follow suit this one, so they stay for as long as they are accepted.
            rejected = np.flatnonzero(~accepted[column + 1 : self._answer_end])
            end = column + 1 + int(rejected[0]) if len(rejected) else self._answer_end
        else:
            self._write(np.array([column]), allowed, logprob, summary)
            matcher.consume_allowed(int(allowed[0]))
            end = column + 1
        self.frontier += 1
        self._move_frontier(matcher, end)

    def _move_frontier(self, matcher: Matcher, end: int) -> None:
        """Moves it over the valid tokens before `end`, and any that the grammar then forces."""
        self.frontier += matcher.consume(self.tokens[self.frontier : end].tolist())
        while forced := matcher.consume_forced(most=self._answer_end - self.frontier):
            columns = self.frontier + np.arange(len(forced))
            self.frontier += len(forced)
            differs = self.tokens[columns] != forced
            self._write(columns[differs], np.array(forced)[differs], FORCED_LOGPROB, None)
        self.is_finished = matcher.has_ended or self.frontier == self._answer_end

    def _write(
        self,
        columns: NDArray[np.intp],
        token_ids: Ids,
        logprobs: Floats | float,
        summaries: Summaries | None,
    ) -> None:
        self._fixed_at[columns[self.tokens[columns] != token_ids]] = self.steps
        self.tokens[columns] = token_ids
        self._logprobs[columns] = logprobs
        if not (self._steering and self._steering.top_logprobs):
            return
        for row, column in enumerate(columns.tolist()):
            if summaries is None:
                self._summaries.pop(column, None)
            else:
                self._summaries[column] = summaries[row]


def _within_bound(entropies: Floats, bound: float) -> Mask:
    """Accepts positions in order of entropy, while those before add up to the bound at most."""
    order = np.argsort(entropies, kind="stable")
    before = np.cumsum(entropies[order]) - entropies[order]
    accepted = np.empty(len(order), np.bool_)
    accepted[order] = before <= bound
    return accepted
