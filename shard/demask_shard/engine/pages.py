from demask_shard.kernels.batch import PAGE_SIZE


def pages_for(positions: int) -> int:
    return -(-positions // PAGE_SIZE)


class PagePool:
    """Hands out KV pages. The last freed go out first, so a CPU shard touches no more memory than its peak needs."""

    def __init__(self, total: int) -> None:
        self.total = total
        self._free = list(reversed(range(total)))

    @property
    def free(self) -> int:
        return len(self._free)

    def take(self, count: int) -> list[int]:
        return [self._free.pop() for _ in range(count)]

    def release(self, pages: list[int]) -> None:
        self._free.extend(reversed(pages))
