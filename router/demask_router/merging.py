"""Makes one stream out of the streams of a call's choices."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import TypeVar

T = TypeVar("T")


def merge(streams: Sequence[AsyncGenerator[T, None]]) -> AsyncGenerator[T, None]:
    """Yields the items of all streams as they come.

    If one stream fails, or the result is closed, all of them are closed.
    """
    return streams[0] if len(streams) == 1 else _merge_several(streams)


async def _merge_several(streams: Sequence[AsyncGenerator[T, None]]) -> AsyncGenerator[T, None]:
    # None stands for the end of one stream.
    queue: asyncio.Queue[T | Exception | None] = asyncio.Queue(maxsize=1)

    async def forward(stream: AsyncGenerator[T, None]) -> None:
        try:
            async with aclosing(stream):
                async for item in stream:
                    await queue.put(item)
            await queue.put(None)
        except Exception as error:
            await queue.put(error)

    tasks = [asyncio.create_task(forward(stream)) for stream in streams]
    try:
        unfinished = len(tasks)
        while unfinished:
            item = await queue.get()
            if isinstance(item, Exception):
                raise item
            if item is None:
                unfinished -= 1
            else:
                yield item
    finally:
        for task in tasks:
            task.cancel()
