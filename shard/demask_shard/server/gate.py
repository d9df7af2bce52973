"""Pauses a shard at a moment when no answer needs its present weights."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager

POLL_SECONDS = 0.01


class Gate:
    """A router's call may be several requests, and a request may move here from a failed shard.

    So only routers know when the weights are no longer needed. Each *holds* them for as long as it
    watches the shard's load, and lets go once the calls that began before a pause have ended.
    """

    def __init__(self, has_requests: Callable[[], bool]) -> None:
        self.is_paused = False  # It turns true while holders may still send requests.
        self.is_asleep = False
        self.pauses_ended = 0
        self._has_requests = has_requests
        self._holders = 0
        self._turn = asyncio.Lock()

    @property
    def refuses_requests(self) -> bool:
        return self.is_asleep or (self.is_paused and not self._holders)

    @contextmanager
    def holding(self, is_wanted: bool) -> Iterator[bool]:
        """Yields whether the hold was granted. None is granted during a pause."""
        holds = is_wanted and not self.is_paused
        self._holders += holds
        try:
            yield holds
        finally:
            self._holders -= holds

    @asynccontextmanager
    async def pause(self) -> AsyncIterator[None]:
        async with self._turn:
            self.is_paused = True
            try:
                while self._holders or self._has_requests():  # noqa: ASYNC110
                    await asyncio.sleep(POLL_SECONDS)
                yield
            finally:
                self.is_paused = False
                self.pauses_ended += 1
