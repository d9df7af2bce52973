"""Sends the lines to a server, a bounded number at a time, and hands their records on in order."""

import asyncio
import math
import random
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import grpc

from demask import AsyncClient, DemaskError, Prompt, Reason, Reply
from demask_launcher.batch.lines import Line
from demask_launcher.batch.parsing import Defaults, fields_of, request_of
from demask_launcher.batch.records import Record, answer_fields, error_fields

Code = grpc.StatusCode
# This many lines are held per request in flight, so that one slow answer neither idles the server
# nor fills memory.
LOOKAHEAD = 16
FIRST_PAUSE, LONGEST_PAUSE = 0.05, 2.0  # seconds before a retry
PROBE_SECONDS = 60  # above a router's default wait for its first shard


class Answerer:
    def __init__(
        self, client: AsyncClient, defaults: Defaults, json_lines: bool, concurrency: int
    ) -> None:
        self._client = client
        self._defaults = defaults
        self._json_lines = json_lines
        self._slots = asyncio.Semaphore(concurrency)
        self._window = concurrency * LOOKAHEAD

    async def answer_all(self, lines: Iterable[Line], write: Callable[[Record], None]) -> None:
        """Even a run that ends early writes the records that were waiting for their turn.

        A run ends early if it is cancelled or loses the server.
        """
        pending: deque[asyncio.Task[Record]] = deque()
        try:
            async with asyncio.TaskGroup() as group:
                for line in lines:
                    pending.append(group.create_task(self._answer(line)))
                    if len(pending) == self._window:
                        write(await pending[0])
                        pending.popleft()
                while pending:
                    write(await pending[0])
                    pending.popleft()
        except ExceptionGroup as failures:
            if failures.subgroup(OSError):  # the output failed, so nothing more can be written
                pending.clear()
            raise failures.exceptions[0] from None
        finally:
            for task in pending:
                if task.done() and not task.cancelled() and not task.exception():
                    write(task.result())

    async def _answer(self, line: Line) -> Record:
        record: Record = {"line": line.number}
        try:
            fields = fields_of(line, self._json_lines)
            if "id" in fields:
                record["id"] = fields["id"]
            prompt, options = request_of(fields, self._defaults)
            async with self._slots:
                return record | answer_fields(await self._generate(prompt, **options))
        except DemaskError as error:
            if await self._would_fail_every_line(error):
                raise
            return record | error_fields(error)
        except Exception as error:  # whatever one line causes, the others go on
            failure = DemaskError(Code.INTERNAL, f"the line could not be handled: {error!r:.200}")
            return record | error_fields(failure)

    async def _generate(self, prompt: Prompt, timeout: float | None, **options: Any) -> Reply:
        """Waits for room while the server is full. The timeout covers all attempts."""
        give_up_at = time.monotonic() + (timeout or math.inf)
        longest = FIRST_PAUSE
        while True:
            try:
                return await self._client.generate(
                    prompt, timeout=give_up_at - time.monotonic(), **options
                )
            except DemaskError as error:
                # The pause is random, so that refused requests do not return together.
                pause = random.uniform(longest / 2, longest)
                if not _is_full(error) or time.monotonic() + pause >= give_up_at:
                    raise
            await asyncio.sleep(pause)
            longest = min(2 * longest, LONGEST_PAUSE)

    async def _would_fail_every_line(self, error: DemaskError) -> bool:
        """UNAVAILABLE may be one request's alone, such as one pinned to a shard that died."""
        if error.code != Code.UNAVAILABLE:
            return error.code == Code.UNAUTHENTICATED
        try:
            return not any(
                shard.ready for shard in await self._client.shards(timeout=PROBE_SECONDS)
            )
        except DemaskError:
            return True


def _is_full(error: DemaskError) -> bool:
    """gRPC gives the same code to a message that is too large, which no pause would help."""
    return error.code == Code.RESOURCE_EXHAUSTED and error.reason != Reason.REQUEST_TOO_LARGE
