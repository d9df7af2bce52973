"""The pages of sliding layers, which a request gives back as they leave its window.

They have a pool of their own. It is large enough for all that may run at once, so taking from it
never fails and never preempts.
"""

from array import array
from collections.abc import Sequence

from demask_shard.scheduling.page_pool import PagePool
from demask_shard.scheduling.prefixes import PageKey
from demask_shard.step.pages import PAGE_SIZE, PageTable, pages_for

# What an entry holds once its page is given back. It is a real page's number, but is never read.
UNREAD_PAGE = 0


def window_pages_per_request(window: int, block_length: int) -> int:
    """The most that a request holds, besides those for the tokens of one step.

    Both its window and a step's tokens may begin inside a page.
    """
    return pages_for(window + block_length) + 2


class Window:
    """One request's side of the pool. A block sees the `length` - 1 positions before it."""

    def __init__(self, pool: PagePool, length: int, table: PageTable) -> None:
        self._pool = pool
        self._length = length
        self._pages = table.window = array("i")
        self._first_held = 0  # The entries below this one have been given back.

    @property
    def held(self) -> Sequence[int]:
        return self._pages[self._first_held :]

    def cover(self, end: int) -> None:
        """Takes pages for the positions below `end`."""
        self._pages.extend(self._pool.take(pages_for(end) - len(self._pages)))

    def slide(self, cached: int) -> None:
        """Gives back the pages that no position from `cached` on can see."""
        for entry in range(self._first_held, self._first_seen(cached)):
            self._pool.release([self._pages[entry]])
            self._pages[entry] = UNREAD_PAGE
            self._first_held = entry + 1

    def release(self) -> None:
        self._pool.release(self.held)
        del self._pages[:]
        self._first_held = 0

    def publish(self, keys: Sequence[PageKey], entries: range) -> None:
        for entry in range(max(entries.start, self._first_held), entries.stop):
            self._pool.publish(keys[entry], self._pages[entry])

    def longest_prefix(self, keys: Sequence[PageKey], most_pages: int) -> int:
        """The pages of the longest prefix whose last window is still published."""
        end = most_pages
        entry = end - 1
        while entry >= self._first_seen(end * PAGE_SIZE):
            if self._pool.find(keys[entry]) is None:
                end = entry  # The prefix must end before the gap, so its window moves back too.
            entry -= 1
        return end

    def reuse(self, keys: Sequence[PageKey], end: int) -> None:
        """Swaps its pages for the last window of a prefix that `longest_prefix` has found."""
        first = self._first_seen(end * PAGE_SIZE)
        shared = [page for key in keys[first:end] if (page := self._pool.find(key)) is not None]
        self._pool.add_holder(shared)
        self.release()
        self._pages.extend([UNREAD_PAGE] * first + shared)
        self._first_held = first

    def _first_seen(self, position: int) -> int:
        return max(0, position - self._length + 1) // PAGE_SIZE
