from collections import OrderedDict
from collections.abc import Hashable, Sequence


class PagePool:
    """Hands out KV pages.

    A page that is published under a key can be shared, and outlives its holders.

    A published page counts as free while no one holds it. It is overwritten only when no blank page
    is left, the least recently used first.
    """

    def __init__(self, total: int, first: int = 0) -> None:
        """Its pages are numbered from `first`."""
        self.total = total
        self._blank = list(reversed(range(first, first + total)))
        self._holders = [0] * (first + total)
        self._page_of_key: dict[Hashable, int] = {}
        self._key_of_page: dict[int, Hashable] = {}
        # These are published pages, the least recently used first.
        self._unheld: OrderedDict[int, None] = OrderedDict()

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._unheld)

    def find(self, key: Hashable) -> int | None:
        return self._page_of_key.get(key)

    def holders(self, page: int) -> int:
        return self._holders[page]

    def take(self, count: int) -> list[int]:
        """Returns pages for the caller alone to write. That many must be free."""
        pages = [self._blank.pop() if self._blank else self._evict() for _ in range(count)]
        for page in pages:
            self._holders[page] = 1
        return pages

    def add_holder(self, pages: Sequence[int]) -> None:
        """Makes the caller one more holder of published pages."""
        for page in pages:
            self._unheld.pop(page, None)
            self._holders[page] += 1

    def publish(self, key: Hashable, page: int) -> None:
        """The page must never be written again. If the key has a page already, that one stays."""
        if key not in self._page_of_key and page not in self._key_of_page:
            self._page_of_key[key] = page
            self._key_of_page[page] = key

    def release(self, pages: Sequence[int]) -> None:
        # A prefix's end is released first and so evicted first, since it is of no use without its
        # start.
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            if page in self._key_of_page:
                self._unheld[page] = None
            else:
                self._blank.append(page)

    def forget(self) -> None:
        """Withdraws all that is published. Pages that are held stay with their holders."""
        self._blank += self._unheld
        self._unheld.clear()
        self._page_of_key.clear()
        self._key_of_page.clear()

    def _evict(self) -> int:
        page, _ = self._unheld.popitem(last=False)
        del self._page_of_key[self._key_of_page.pop(page)]
        return page
