"""Where a request's KV lies."""

from array import array
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

# Positions per page. The *slot* of a position is page * PAGE_SIZE + position % PAGE_SIZE.
PAGE_SIZE = 32
NO_SLOT = -1


def pages_for(positions: int) -> int:
    return -(-positions // PAGE_SIZE)


@dataclass(slots=True)
class PageTable:
    """The pages that one request holds.

    The scheduler fills it, and the request's segments refer to it.
    """

    # Entry n holds the positions from n * PAGE_SIZE on.
    pages: "array[int]" = field(default_factory=lambda: array("i"))
    # These hold KV that matters for one step only. The next step may overwrite it.
    scratch: "array[int]" = field(default_factory=lambda: array("i"))
    # It is like `pages`, for the pool of the model's sliding layers, if it has any.
    window: "array[int] | None" = None

    def slots(self, positions: NDArray[np.intp]) -> NDArray[np.int32]:
        pages = np.array(self.pages)[positions // PAGE_SIZE]
        return np.asarray(pages * PAGE_SIZE + positions % PAGE_SIZE, np.int32)
