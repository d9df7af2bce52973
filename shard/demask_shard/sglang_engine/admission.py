import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class QueueFullError(Exception):
    pass


class Admission:
    """Lets requests in by order of arrival, each with all the KV that it can need.

    SGLang's diffusion mode would admit more than its cache holds, and then crash.
    """

    def __init__(self, positions: int, max_running: int, max_waiting: int) -> None:
        self.running = 0
        self._free = positions
        self._max_running = max_running
        self._max_waiting = max_waiting
        self._queue: dict[asyncio.Event, int] = {}

    @property
    def waiting(self) -> int:
        return len(self._queue)

    @asynccontextmanager
    async def place(self, positions: int) -> AsyncIterator[None]:
        admitted = asyncio.Event()
        self._queue[admitted] = positions
        try:
            self._admit()
            if self.waiting > self._max_waiting:
                raise QueueFullError
            await admitted.wait()
            yield
        finally:
            if self._queue.pop(admitted, None) is None:
                self._free += positions
                self.running -= 1
            self._admit()

    def _admit(self) -> None:
        while self._queue and self.running < self._max_running:
            admitted, positions = next(iter(self._queue.items()))
            if positions > self._free:
                return
            self._free -= self._queue.pop(admitted)
            self.running += 1
            admitted.set()
