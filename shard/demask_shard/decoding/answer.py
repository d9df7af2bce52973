import enum
from collections.abc import Set
from typing import NamedTuple


class Finish(enum.Enum):
    STOP = enum.auto()
    LENGTH = enum.auto()


class Scoring(NamedTuple):
    """An answer that is given, and how to score it."""

    token_ids: list[int]
    method: str
    samples: int


class Answer:
    """Cuts a loop's finished tokens at `max_tokens` or just after the first stop id."""

    def __init__(self, max_tokens: int, stop_ids: Set[int]) -> None:
        self.room = max_tokens
        self.finish: Finish | None = None
        self._stop_ids = stop_ids

    def extend(self, token_ids: list[int]) -> list[int]:
        """Returns those of the tokens that belong to the answer."""
        if self.finish:
            return []
        kept = token_ids[: self.room]
        if not self._stop_ids.isdisjoint(kept):
            self.finish = Finish.STOP
            stop = next(index for index, token_id in enumerate(kept) if token_id in self._stop_ids)
            return kept[: stop + 1]
        self.room -= len(kept)
        if self.room == 0:
            self.finish = Finish.LENGTH
        return kept
