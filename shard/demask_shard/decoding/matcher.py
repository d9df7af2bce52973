"""Follows one answer through its grammar."""

from collections.abc import Sequence, Set
from copy import copy
from itertools import takewhile

import numpy as np

from demask_common.grammar.tokenizer import GrammarTokenizer
from demask_shard.step.rows import Bitmask


class Matcher:
    """It has *consumed* a valid prefix of the answer, and judges what may follow.

    A stop id is valid only where the grammar may end. All that follows one is cut from the answer,
    and so counts as valid.
    """

    def __init__(
        self,
        tokenizer: GrammarTokenizer,
        grammar: str,
        *,
        stop_ids: Set[int],
        mask_id: int,
        answer: Sequence[int] = (),
        barred_ids: Sequence[int] = (),
    ) -> None:
        """Compiling may take seconds, without the GIL. Other shards have written `answer`.

        No answer may hold one of the `barred_ids`, whatever the grammar says.
        """
        self.has_ended = False
        # Where the grammar itself ends an answer, it writes a stop id of the model's if it can.
        own_stops = [token_id for token_id in tokenizer.stop_ids if token_id in stop_ids]
        self.stop_id = min(own_stops or stop_ids)
        self._stop_ids = stop_ids
        self._barred_ids = barred_ids
        self._control_ids = {*stop_ids, mask_id, *barred_ids}
        self._vocab_size = tokenizer.vocab_size
        self._matcher = tokenizer.compile(grammar)
        self._is_stuck = self.consume(answer) < len(answer)

    @property
    def has_failed(self) -> bool:
        """The grammar is invalid, has passed a limit, or allows no token that can be written."""
        return self._is_stuck or self._matcher.is_error()

    def copy(self) -> "Matcher":
        """A matcher that goes on from here by itself."""
        twin = copy(self)
        twin._matcher = self._matcher.deep_copy()
        return twin

    def consume(self, token_ids: Sequence[int]) -> int:
        """Consumes as many of the tokens as are valid, and returns that number."""
        if self.has_ended:
            return len(token_ids)
        text = list(takewhile(self._is_text, token_ids))
        count = self._matcher.try_consume_tokens(text)
        is_at_stop = count == len(text) < len(token_ids) and token_ids[count] in self._stop_ids
        if is_at_stop and self._matcher.is_accepting():
            self.has_ended = True
            return len(token_ids)
        return count

    def consume_allowed(self, token_id: int) -> None:
        """For a token drawn under `bitmask`, which is invalid only if no token was allowed."""
        if not self.consume([token_id]):
            self._is_stuck = True

    def consume_forced(self, most: int) -> list[int]:
        """Consumes and returns up to `most` tokens over which the grammar leaves no choice."""
        if self.has_ended:
            return []
        forced = list(takewhile(self._is_text, self._matcher.compute_ff_tokens()))[:most]
        del forced[self.consume(forced) :]
        if len(forced) < most and self._matcher.is_stopped() and self.consume([self.stop_id]):
            forced.append(self.stop_id)
        return forced

    def bitmask(self) -> Bitmask:
        """The tokens that may come next.

        Of text that the grammar forces it allows only one tokenization, whereas `consume` takes
        any. So it must never be used to judge a token.
        """
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8).copy()
        may_end = self._matcher.is_accepting()
        for token_id in (*self._stop_ids, *self._barred_ids):
            byte, bit = divmod(token_id, 8)
            if may_end and token_id not in self._barred_ids:
                bits[byte] |= 1 << bit
            else:
                bits[byte] &= 0xFF ^ (1 << bit)
        return bits.view(np.int32)

    def _is_text(self, token_id: int) -> bool:
        """A grammar can name any id, even one that the model does not have."""
        return token_id < self._vocab_size and token_id not in self._control_ids
