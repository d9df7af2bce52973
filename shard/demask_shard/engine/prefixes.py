"""Finds and publishes the KV pages that requests can share."""

import hashlib
import math
from array import array

from demask_shard.engine.pages import PagePool
from demask_shard.kernels.batch import PAGE_SIZE


class Prefix:
    """One request's side of the prefix cache.

    A position's KV depends on the attention block's length, and on every token up to the end of its own block. So the
    unit of sharing is the shortest run of whole blocks that is also whole pages, keyed by a digest of all that.
    """

    def __init__(self, canvas: list[int], attention_block: int) -> None:
        self._canvas = canvas
        self._unit = math.lcm(attention_block, PAGE_SIZE)  # positions
        self._digest = str(attention_block).encode()
        self._keys: list[tuple[bytes, int]] = []  # one per page
        self._published = 0  # pages

    def find(self, pool: PagePool, length: int) -> list[int]:
        """The pages that others have left for at most the first `length` positions."""
        pages = pool.find(self._keys_up_to(length))
        return pages[: len(pages) - len(pages) % (self._unit // PAGE_SIZE)]

    def publish(self, pool: PagePool, pages: list[int], length: int) -> None:
        """Offers the first `length` positions, whose KV is final."""
        if length - self._published * PAGE_SIZE >= self._unit:
            keys = self._keys_up_to(length)
            for index in range(self._published, len(keys)):
                pool.publish(keys[index], pages[index])
            self._published = len(keys)

    def _keys_up_to(self, length: int) -> list[tuple[bytes, int]]:
        for start in range(len(self._keys) * PAGE_SIZE, length - self._unit + 1, self._unit):
            tokens = array("i", self._canvas[start : start + self._unit]).tobytes()
            self._digest = hashlib.sha256(self._digest + tokens).digest()
            self._keys += [(self._digest, index) for index in range(self._unit // PAGE_SIZE)]
        return self._keys[: length // self._unit * self._unit // PAGE_SIZE]
