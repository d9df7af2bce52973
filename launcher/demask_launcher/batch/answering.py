"""Sends the lines to a server, a bounded number at a time, and hands their records on in order."""

import asyncio
import math
import random
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

import grpc

from demask import AsyncClient, DemaskError, Prompt, Reason, Reply
from demask_launcher.batch.lines import Line
from demask_launcher.batch.parsing import Defaults, fields_of, request_of
from demask_launcher.batch.records import Record, answer_fields, error_fields
from demask_launcher.batch.server import Server, ServerLostError, is_interruption

Code = grpc.StatusCode
# This many lines are held per request in flight, so that one slow answer neither idles the server
# nor fills memory.
LOOKAHEAD = 16
FIRST_PAUSE, LONGEST_PAUSE = 0.05, 2.0  # seconds before a retry
# A line that fails this often while the server is well is taken for the cause.
MOST_LONE_FAILURES = 3
# A line that is interrupted this often ends the run, because it may be what kills the server.
MOST_INTERRUPTIONS = 30


class Answerer:
    def __init__(
        self,
        server: Server,
        defaults: Defaults,
        json_lines: bool,
        concurrency: int,
        labels: tuple[str, ...] = ("id",),
    ) -> None:
        """`labels` are the keys of a line that are copied to its record, and not sent."""
        self._labels = labels
        self._server = server
        self._defaults = defaults
        self._json_lines = json_lines
        self._slots = asyncio.Semaphore(concurrency)
        self._room = asyncio.Condition()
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
        record: Record = {"line": line.number, "checksum": line.checksum}
        try:
            fields = fields_of(line, self._json_lines)
            record |= {key: fields.pop(key) for key in self._labels if key in fields}
            prompt, options = request_of(fields, self._defaults)
            options["model"] = self._server.model_for(options.get("model"))
            async with self._slots:
                reply = await self._generate(prompt, options)
            async with self._room:
                self._room.notify()
            return record | answer_fields(reply, options["model"])
        except ServerLostError:
            raise
        except DemaskError as error:
            return record | error_fields(error)
        except Exception as error:  # whatever one line causes, the others go on
            failure = DemaskError(Code.INTERNAL, f"the line could not be handled: {error!r:.200}")
            return record | error_fields(failure)

    async def _generate(self, prompt: Prompt, options: dict[str, Any]) -> Reply:
        """Raises DemaskError for a failure that is the line's own, and otherwise ServerLostError.

        A failure that the server may have caused leads to a check of its health. If it is unwell,
        the line waits for it and is sent again, with a fresh timeout. If it is well, the failure
        may be the line's own, which a few repeats settle.
        """
        lone_failures = 0
        pauses = _pauses()
        for _ in range(MOST_INTERRUPTIONS):
            async with self._server.borrow() as client:
                try:
                    return await self._generate_when_there_is_room(client, prompt, **options)
                except DemaskError as error:
                    failure = error
                if failure.code == Code.UNAUTHENTICATED:
                    raise ServerLostError(failure)
                if not self._may_be_the_servers(failure, options["model"]):
                    raise failure
                health = await self._server.check(client)
            if health.problem:
                await self._server.reconnect(client)
            elif failure.code == Code.DEADLINE_EXCEEDED:
                raise failure
            elif _may_be_the_lines_own(failure, health.gives_reasons):
                lone_failures += 1
                if lone_failures == MOST_LONE_FAILURES:
                    raise failure
            await asyncio.sleep(next(pauses))
        raise ServerLostError(failure)

    def _may_be_the_servers(self, failure: DemaskError, model: str) -> bool:
        has_lost_model = failure.code == Code.NOT_FOUND and model == self._server.model
        return is_interruption(failure) or has_lost_model or failure.code == Code.DEADLINE_EXCEEDED

    async def _generate_when_there_is_room(
        self, client: AsyncClient, prompt: Prompt, timeout: float | None, **options: Any
    ) -> Reply:
        """The timeout covers all attempts."""
        give_up_at = time.monotonic() + (timeout or math.inf)
        pauses = _pauses()
        while True:
            try:
                return await client.generate(
                    prompt, timeout=give_up_at - time.monotonic(), **options
                )
            except DemaskError as error:
                pause = next(pauses) + (error.retry_after or 0)
                if not _is_full(error) or time.monotonic() + pause >= give_up_at:
                    raise
            # An answer that ends makes room for one more line, which need not sit out its pause.
            with suppress(TimeoutError):
                async with asyncio.timeout(pause), self._room:
                    await self._room.wait()


def _pauses() -> Iterator[float]:
    """They are random, so that refused requests do not return together."""
    longest = FIRST_PAUSE
    while True:
        yield random.uniform(longest / 2, longest)
        longest = min(2 * longest, LONGEST_PAUSE)


def _may_be_the_lines_own(error: DemaskError, router_gives_reasons: bool) -> bool:
    """A line may be pinned to a shard that is gone, or ask for a model whose shards are.

    An older router says that with a bare UNAVAILABLE, just as gRPC reports a lost connection.
    """
    if error.reason == Reason.NO_READY_SHARD:
        return True
    return error.reason == Code.UNAVAILABLE.name and not router_gives_reasons


def _is_full(error: DemaskError) -> bool:
    """gRPC gives the same code to a message that is too large, which no pause would help."""
    return error.code == Code.RESOURCE_EXHAUSTED and error.reason != Reason.REQUEST_TOO_LARGE
