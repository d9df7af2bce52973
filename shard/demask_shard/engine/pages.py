from collections import OrderedDict
from collections.abc import Hashable, Iterable

from demask_shard.kernels.batch import PAGE_SIZE


def pages_for(positions: int) -> int:
    return -(-positions // PAGE_SIZE)


class PagePool:
    """Hands out KV pages. One that has been published under a key can be shared, and outlives its users.

    Such a page counts as free while no one holds it. It is overwritten only when no blank page is left, the least
    recently used first.
    """

    def __init__(self, total: int) -> None:
        self.total = total
        self._blank = list(reversed(range(total)))
        self._holders = [0] * total
        self._published: dict[Hashable, int] = {}
        self._keys: dict[int, Hashable] = {}
        self._unheld: OrderedDict[int, None] = OrderedDict()  # published pages, the least recently used first

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._unheld)

    def find(self, keys: Iterable[Hashable]) -> list[int]:
        """The pages of the keys, up to the first that has none."""
        pages = []
        for key in keys:
            if (page := self._published.get(key)) is None:
                break
            pages.append(page)
        return pages

    def take(self, count: int, shared: list[int]) -> list[int] | None:
        """`count` pages that begin with the shared ones, or None if there are too few."""
        if count - len(shared) > self.free - sum(page in self._unheld for page in shared):
            return None
        for page in shared:
            self._unheld.pop(page, None)
        pages = shared + [self._blank.pop() if self._blank else self._evict() for _ in range(count - len(shared))]
        for page in pages:
            self._holders[page] += 1
        return pages

    def publish(self, key: Hashable, page: int) -> None:
        """The page must never be written again."""
        if key not in self._published and page not in self._keys:
            self._published[key], self._keys[page] = page, key

    def release(self, pages: list[int]) -> None:
        for page in reversed(pages):  # a prefix's end goes first, since it is of no use without its start
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            if page in self._keys:
                self._unheld[page] = None
            else:
                self._blank.append(page)

    def _evict(self) -> int:
        page, _ = self._unheld.popitem(last=False)
        del self._published[self._keys.pop(page)]
        return page
