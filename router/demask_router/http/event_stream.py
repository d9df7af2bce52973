"""Server-sent events, with comments between them so that no proxy takes the stream for dead."""

import asyncio
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from aiohttp import web

HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}
COMMENT = b": keep-alive\n\n"


class ServerEvent(NamedTuple):
    data: Mapping[str, Any] | str
    name: str = ""

    def encode(self) -> bytes:
        data = self.data if isinstance(self.data, str) else json.dumps(self.data)
        heading = f"event: {self.name}\n" if self.name else ""
        return f"{heading}data: {data}\n\n".encode()


class EventStream:
    """Its headers go out with its first bytes. Until then, a refusal can have its own status."""

    def __init__(self, request: web.Request) -> None:
        self.response = web.StreamResponse(headers=HEADERS)
        self.is_open = False
        self._request = request
        self._writing = asyncio.Lock()
        self._has_written = False  # since the last look

    async def send(self, events: Iterable[ServerEvent]) -> None:
        if data := b"".join(event.encode() for event in events):
            self._has_written = True
            await self._write(data)

    @contextmanager
    def kept_alive(self, seconds: float, may_open: Callable[[], bool]) -> Iterator[None]:
        """No silence lasts longer than `seconds`, once the stream is open or may be."""

        async def comment_in_silences() -> None:
            with suppress(ConnectionError):
                while True:
                    self._has_written = False
                    await asyncio.sleep(seconds / 2)
                    if not self._has_written and (self.is_open or may_open()):
                        await self._write(COMMENT)

        commenting = asyncio.create_task(comment_in_silences())
        try:
            yield
        finally:
            commenting.cancel()

    async def _write(self, data: bytes) -> None:
        async with self._writing:
            self.is_open = True
            await self.response.prepare(self._request)
            await self.response.write(data)
