import numpy as np
from numpy.typing import NDArray

from demask_shard.decoding.cohort import Ask, Commit
from demask_shard.decoding.loops.jacobi import Jacobi
from demask_shard.decoding.predictions import Predictions
from demask_shard.decoding.rules.threshold import confident_enough
from demask_shard.step.noise import noise_keys
from demask_shard.step.rows import Summaries, greedy_rows
from demask_shard.step.segments import Pass, Segment, Visibility


class Speculative(Jacobi):
    """Nemotron's self-speculation: the Jacobi loop, with guesses that the model drafts itself.

    A *draft* is an open block of the last accepted token and masks. Once the threshold rule has
    filled it, a Jacobi step verifies it, and that round counts as one step. Drafts see neither
    penalties nor a grammar, which can only cost speed.
    """

    reads = (*Jacobi.reads, "threshold", "draft_adapter")
    own_defaults = (("threshold", 0.0),)

    _masks: NDArray[np.intp]  # the positions that the draft has yet to fill
    _draft_end: int

    @property
    def is_drafting(self) -> bool:
        return bool(len(self._masks))

    def draft(self) -> list[int]:
        token_ids: list[int] = self.canvas[len(self._text) : self._draft_end].tolist()
        return token_ids

    def ask(self, first_token: int) -> Ask:
        if not self.is_drafting:
            return super().ask(first_token)
        # Masks get the noise of the rows that will verify them, so sampled guesses can be right.
        rows = greedy_rows(self._masks - self.cached + first_token)._replace(
            temperatures=np.full(len(self._masks), self.settings.temperature, np.float32),
            noise_keys=noise_keys(self.settings.seed, self._masks - 1, 0),
        )
        self.mark_cached(self._final_length())
        return Ask(rows, self._fill_draft)

    def _fill_draft(self, summaries: Summaries) -> None:
        predictions = Predictions.gather(summaries, np.arange(len(summaries)))
        selected = confident_enough(predictions.confidence, self.settings.threshold)
        self.canvas[self._masks[selected]] = predictions.candidate[selected]
        self._masks = self._masks[~selected]
        if not self.is_drafting:
            self._guesses = self.draft()[: self.length - len(self._text) - 1]
            self.positions_needed = len(self._text) + len(self._guesses)
        self._drop_offer()

    def accept(self, summaries: Summaries) -> Commit:
        is_seed = len(self._text) == self.prompt_length
        commit = super().accept(summaries)
        if is_seed:  # The first token comes from the prefill, which is no step.
            self.steps -= 1
        return commit

    def _guess(self, unaccepted: list[int]) -> None:
        """Opens the next draft. It is cut only at the end of the context."""
        end = len(self._text)
        self._draft_end = end
        if end > self.prompt_length:
            self._draft_end = min(end + self.settings.block_length - 1, self.traits.context_length)
        self._guesses = []
        self._masks = np.arange(end, self._draft_end)
        self.canvas[self._masks] = self.mask_id
        self.positions_needed = self._draft_end

    def _next_segments(self) -> list[Segment]:
        if not self.is_drafting:
            return super()._next_segments()
        start = self._final_length()
        draft = self._segment(start, self._draft_end)
        draft.visibility = Visibility(self._draft_end - start, origin=start)
        draft.kind = Pass.ADAPTED if self.settings.draft_adapter else Pass.PLAIN
        return [self._segment(self.cached, start), draft] if self.cached < start else [draft]
