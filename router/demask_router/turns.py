"""Lets the choices of one call take turns when the shards cannot hold them all."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import grpc

from demask.errors import DemaskError

RETRY_FULL_SECONDS = 0.2


class Turns:
    """A call is admitted once a shard takes any of its choices. The others then wait for room."""

    def __init__(self, patience: float) -> None:
        self._patience = patience  # seconds to wait while no choice is on a shard
        self._on_shards = 0
        self._last_left_at: float | None = None
        self._freed_places = asyncio.Semaphore(0)
        self._line = asyncio.Lock()

    @contextmanager
    def on_shard(self) -> Iterator[None]:
        """Surrounds one choice's call to a shard."""
        refused = False
        self._on_shards += 1
        try:
            yield
        except DemaskError as error:
            refused = error.code == grpc.StatusCode.RESOURCE_EXHAUSTED
            raise
        finally:
            self._on_shards -= 1
            if not refused:
                self._last_left_at = time.monotonic()
                self._freed_places.release()

    def worth_waiting(self) -> bool:
        """If the shards refuse every choice, this is false for the last, and the call fails."""
        if self._on_shards:
            return True
        if self._last_left_at is None:
            return False
        return time.monotonic() - self._last_left_at < self._patience

    async def wait(self) -> None:
        """Returns when it is this choice's turn to try again."""
        async with self._line:
            # Another caller may take a freed place, so after the first the line also moves by time.
            timeout = None if self._last_left_at is None else RETRY_FULL_SECONDS
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    await self._freed_places.acquire()
