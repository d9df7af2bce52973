"""Holds a block to a grammar, and intervenes only after the grammar has rejected a token.

The *frontier* is the block's first position that the matcher has not consumed. A block starts
*free*: its rule runs as usual, and the matcher only reads. So an answer that is valid anyway keeps
its tokens and its steps. After a rejection the block is *strict*: the frontier's row is drawn from
the allowed tokens alone, and every step fixes that position at least.

Strictness ends with its block, so committed tokens remain all the state that a request has.
"""

from demask_shard.decoding.blocks import Blocks
from demask_shard.decoding.matcher import Matcher
from demask_shard.decoding.predictions import Predictions

FORCED_LOGPROB = 0.0  # The grammar leaves no other token, so a forced one is certain.


class Frontier:
    def __init__(self, matcher: Matcher, columns: range, mask_id: int, revises: bool) -> None:
        """`columns` hold the answer. `revises` says whether the rule may change written tokens."""
        self.matcher = matcher
        self.column = columns.start
        self.is_strict = False
        self._end = columns.stop
        self._mask_id = mask_id
        self._revises = revises

    def review(self, blocks: Blocks, index: int, predictions: Predictions) -> None:
        """Follows the rule's step. It corrects block `index` in place, so `blocks` is a copy."""
        if self.is_strict:
            self._fix_frontier(blocks, index, predictions)
        elif self._revises and not blocks.finished[index]:
            return  # A matcher cannot take a token back, so it waits for the rule's last word.

        self._consume_written(blocks, index)
        if not self.is_strict:
            return
        while forced := self.matcher.consume_forced(most=self._end - self.column):
            self._write_forced(blocks, index, forced)
            self._consume_written(blocks, index)
        self._freeze(blocks, index)

    def choose_seed(self, candidates: list[int]) -> int:
        """Consumes a block's first token: the free candidate if it is valid, else the allowed one.

        Returns its index in that pair.
        """
        free, allowed = candidates
        self.column += 1
        if self.matcher.consume([free]):
            return 0
        self.matcher.consume_allowed(allowed)
        return 1

    def _fix_frontier(self, blocks: Blocks, index: int, predictions: Predictions) -> None:
        """The frontier takes its candidate if the rule has written nothing valid there."""
        place = (index, self.column)
        if blocks.masked[place] or not self.matcher.consume([int(blocks.tokens[place])]):
            _write(blocks, place, predictions.candidate[place], predictions.logprob[place])
            self.matcher.consume_allowed(int(blocks.tokens[place]))
        self.column += 1

    def _consume_written(self, blocks: Blocks, index: int) -> None:
        """Afterwards the frontier is at a mask, or at the end."""
        written: list[int] = blocks.tokens[index, self.column : self._end].tolist()
        if self._mask_id in written:
            del written[written.index(self._mask_id) :]
        valid = self.matcher.consume(written)
        self.column += valid
        if valid < len(written):
            self.is_strict = True
            self._mask_the_rest(blocks, index)

    def _write_forced(self, blocks: Blocks, index: int, token_ids: list[int]) -> None:
        for token_id in token_ids:
            place = (index, self.column)
            if blocks.tokens[place] not in (token_id, self._mask_id):
                self._mask_the_rest(blocks, index)
            if blocks.masked[place]:
                _write(blocks, place, token_id, FORCED_LOGPROB)
            self.column += 1

    def _mask_the_rest(self, blocks: Blocks, index: int) -> None:
        """The tokens after a rejected one were chosen to suit it, so they go with it."""
        rest = (index, slice(self.column, None))
        blocks.masked[rest] = blocks.writable[rest]
        blocks.tokens[rest] = self._mask_id

    def _freeze(self, blocks: Blocks, index: int) -> None:
        """No rule may revise what is consumed, and the block is finished when all of it is."""
        blocks.writable[index, : self.column] = False
        is_finished = self.matcher.has_ended or self.column == self._end
        blocks.finished[index] = is_finished
        if is_finished:
            # The masks that are left lie past the answer's end, and are not worth a step.
            blocks.tokens[index, blocks.masked[index]] = self.matcher.stop_id
            blocks.masked[index] = False


def _write(blocks: Blocks, place: tuple[int, int], token_id: int, logprob: float) -> None:
    """Writes one token as a part of the step that the block has just taken."""
    index, _ = place
    blocks.tokens[place] = token_id
    blocks.masked[place] = False
    blocks.logprobs[place] = logprob
    blocks.fixed_at[place] = blocks.step[index, 0] - 1
