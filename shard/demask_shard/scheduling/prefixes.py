"""Finds and publishes the KV pages that requests can share."""

import hashlib
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from demask_shard.scheduling.page_pool import PagePool
from demask_shard.step.pages import PAGE_SIZE
from demask_shard.step.segments import Visibility

PageKey = tuple[bytes, int]  # a unit's digest, and the page's place in the unit


class Prefix:
    """One request's side of the prefix cache.

    A position's KV depends on its visibility, and on every token up to the end of its own block. So
    the *unit* of sharing is the shortest run of whole blocks that is also whole pages. A unit's key
    is a digest of all that its KV depends on, and of the request's salt.
    """

    def __init__(self, canvas: NDArray[np.int32], visibility: Visibility, salt: str) -> None:
        self._canvas = canvas
        self._unit = math.lcm(visibility.block_length, PAGE_SIZE)  # positions
        self._unit_pages = self._unit // PAGE_SIZE
        self._digest = hashlib.sha256(repr((tuple(visibility), salt)).encode()).digest()
        self.keys: list[PageKey] = []  # one for each page
        self.published = 0  # The request's pages below this one need no publishing.

    def hash_up_to(self, length: int) -> int:
        """Hashes the whole units in the first `length` positions, which must be final.

        Returns their pages.
        """
        for start in range(len(self.keys) * PAGE_SIZE, length - self._unit + 1, self._unit):
            tokens = self._canvas[start : start + self._unit].tobytes()
            self._digest = hashlib.sha256(self._digest + tokens).digest()
            self.keys += [(self._digest, place) for place in range(self._unit_pages)]
        return self.whole_pages(length)

    def whole_pages(self, length: int) -> int:
        """How many pages the whole units in the first `length` positions take."""
        return length // self._unit * self._unit_pages

    def key_of(self, page: int, length: int) -> PageKey | None:
        """The key of the request's nth page, if that page's unit ends within `length`."""
        return self.keys[page] if page < self.hash_up_to(length) else None

    def find(self, pool: PagePool, cached: int, length: int) -> list[int]:
        """The published pages of whole units, up to `length`.

        They begin with the unit that holds position `cached`.
        """
        pages = []
        for index in range(self.whole_pages(cached), self.hash_up_to(length)):
            page = pool.find(self.keys[index])
            if page is None:
                break
            pages.append(page)
        return pages[: len(pages) - len(pages) % self._unit_pages]

    def publish(self, pool: PagePool, pages: Sequence[int], length: int) -> None:
        """Offers the request's first `length` positions, whose KV is final."""
        if self.whole_pages(length) > self.published:
            end = self.hash_up_to(length)
            for index in range(self.published, end):
                pool.publish(self.keys[index], pages[index])
            self.published = end
