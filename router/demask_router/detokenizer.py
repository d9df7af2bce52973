"""An answer's text.

It is released only once it can no longer change or turn out to be part of a stop string.
"""

from collections import deque
from collections.abc import Sequence

from demask_router.text_stream import TextStream
from demask_router.tokenizer import ModelTokenizer


class Detokenizer:
    """The result does not depend on how the tokens are grouped into calls."""

    def __init__(
        self,
        tokenizer: ModelTokenizer | None,
        stops: Sequence[str],
        include_stop: bool,
        prompt_ids: Sequence[int] = (),
    ) -> None:
        self.stopped = False
        self.stop_string = ""  # the one that ended the text
        self._stops = stops
        self._include_stop = include_stop
        self._stream = TextStream(tokenizer, prompt_ids) if tokenizer else None
        self._held = ""
        self._released_length = 0
        # Each item says where a held token's text starts in the whole answer.
        self._held_starts: deque[int] = deque()

    def push(self, token_ids: Sequence[int], last: bool = False) -> tuple[str, int]:
        """Returns the text that is now safe to send, and how many more tokens go with it."""
        stream = self._stream
        if stream is None:
            return "", len(token_ids)
        for token_id in token_ids:
            decoded_length = self._released_length + len(self._held)
            self._held_starts.append(decoded_length + stream.offset_of(token_id))
            piece = stream.step(token_id)
            self._held += piece
            cut = self._find_stop(len(piece)) if self._stops else None
            if cut is not None:
                return self._release(cut)
        if last:
            piece = stream.pending_text()
            self._held += piece
            cut = self._find_stop(len(piece))
            if cut is not None:
                return self._release(cut)
        if last or not self._stops:
            return self._release(len(self._held), all_tokens=True)
        return self._release(len(self._held) - self._possible_stop_length())

    def _find_stop(self, new_length: int) -> int | None:
        """Where the held text must be cut, if its newest characters complete a stop.

        The first stop to end wins.
        """
        old_length = len(self._held) - new_length
        matches = []
        for stop in self._stops:
            earliest_start = max(0, old_length - len(stop) + 1)
            start = self._held.find(stop, earliest_start)
            if start >= 0:
                matches.append((start + len(stop), start, stop))
        if not matches:
            return None
        self.stopped = True
        end, start, self.stop_string = min(matches)
        return end if self._include_stop else start

    def _possible_stop_length(self) -> int:
        """The length of the longest end of the held text that begins a stop."""
        longest_stop = max(len(stop) for stop in self._stops)
        for length in range(min(len(self._held), longest_stop), 0, -1):
            tail = self._held[-length:]
            if any(stop.startswith(tail) for stop in self._stops):
                return length
        return 0

    def _release(self, length: int, all_tokens: bool = False) -> tuple[str, int]:
        text, self._held = self._held[:length], self._held[length:]
        self._released_length += length
        count = 0
        while self._held_starts and (all_tokens or self._held_starts[0] < self._released_length):
            self._held_starts.popleft()
            count += 1
        return text, count
