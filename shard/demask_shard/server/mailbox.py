import asyncio
from collections import deque

from demask_shard.scheduling.messages import Update


class Mailbox:
    """One request's updates on their way out.

    A slow reader misses old drafts, so it holds at most its answer.
    """

    def __init__(self, priority: int = 0) -> None:
        self.priority = priority  # of the request
        self._updates: deque[Update] = deque()
        self._filled = asyncio.Event()

    def put(self, update: Update) -> None:
        if self._updates:
            self._updates[-1].draft_ids = []
            if not self._updates[-1].token_ids:
                self._updates.pop()
        self._updates.append(update)
        self._filled.set()

    async def get(self) -> Update:
        await self._filled.wait()
        if len(self._updates) == 1:
            self._filled.clear()
        return self._updates.popleft()
