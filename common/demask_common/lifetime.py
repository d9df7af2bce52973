"""What signals mean to a server.

SIGTERM lets requests finish before it stops; SIGINT, or a second signal, does not. SIGHUP reloads,
and so does a change to a key or certificate file.
"""

import asyncio
import logging
import signal
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

log = logging.getLogger(__name__)

FILE_CHECK_SECONDS = 1


class Lifetime:
    def __init__(self, watched_files: Sequence[str] = ()) -> None:
        """It must be made before the files are first read, so that no change goes unseen."""
        self._files = watched_files
        self._stamps_read = _stamps_of(watched_files)
        self.stopping = asyncio.Event()
        self._hurrying = asyncio.Event()
        self._reload_asked = asyncio.Event()
        self._has_had_sigterm = False
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGHUP, self._reload_asked.set)
        loop.add_signal_handler(signal.SIGTERM, self._on_sigterm)
        loop.add_signal_handler(signal.SIGINT, self.stop)

    def _on_sigterm(self) -> None:
        """Another node may have begun the drain already, which is no reason to hurry."""
        self.stop(drain=not self._has_had_sigterm)
        self._has_had_sigterm = True

    def stop(self, drain: bool = False) -> None:
        self.stopping.set()
        if not drain:
            self._hurrying.set()

    async def reload_when_asked(self, reload: Callable[[], Awaitable[object]]) -> None:
        """Reloads after each SIGHUP or change, one at a time, until it is cancelled."""
        stamps = self._stamps_read
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(FILE_CHECK_SECONDS if self._files else None):
                    await self._reload_asked.wait()
            previous, stamps = stamps, await asyncio.to_thread(_stamps_of, self._files)
            # A file that is still changing may be half written, so it has to rest for one check.
            has_changed = stamps != self._stamps_read and stamps == previous
            if has_changed or self._reload_asked.is_set():
                self._reload_asked.clear()
                self._stamps_read = stamps
                await reload()

    async def drain(self, busy: Callable[[], bool], timeout: float) -> None:
        """Waits until the server is idle, the timeout passes, or a signal ends the wait."""
        if busy() and not self._hurrying.is_set():
            log.info("draining: running requests have %g s to finish", timeout)
        now = asyncio.get_running_loop().time
        deadline = now() + timeout
        while busy() and not self._hurrying.is_set() and now() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.02)


def _stamps_of(files: Sequence[str]) -> dict[str, tuple[int, int, int]]:
    """It follows links, because Kubernetes updates a mounted Secret by swapping one."""
    stamps = {}
    for file in files:
        with suppress(OSError):
            status = Path(file).stat()
            stamps[file] = (status.st_ino, status.st_ctime_ns, status.st_size)
    return stamps


async def first_of(*awaitables: Awaitable[Any]) -> None:
    """Waits for the first to end, raises its error if it has one, and cancels the rest."""
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in done:
        task.result()
