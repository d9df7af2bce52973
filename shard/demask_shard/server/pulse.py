"""Tells a frozen child process from one that is idle, waiting or slow.

psutil is imported only where it is used, because a router runs without it.
"""

import time
from contextlib import suppress

from demask_common.tether import Tethered

SHORTEST_TIMEOUT = 2.0  # Seconds. A busy machine may keep a healthy process waiting for less.
PINGS_PER_TIMEOUT = 4
LONGEST_GAP = 0.5  # Seconds. Of a longer time between two checks, the rest is our own pause.
TIMEOUTS_WHILE_LOADING = 20
COMPUTING_SHARE = 0.05  # Of one core. Libraries' background threads use less.


class Pulse:
    """A process is frozen when it has answered no ping for a timeout.

    One that waits for a disk, a download, a compiler or another rank still answers. But start-up
    also runs native code that holds the GIL, so that no ping is answered: compiler passes, the
    CUDA driver, graph capture. Unless a signal has stopped it, a process that loads may therefore
    be silent for as long as it computes, and otherwise for TIMEOUTS_WHILE_LOADING timeouts.
    """

    def __init__(self, child: Tethered, timeout: float, with_descendants: bool = False) -> None:
        """`with_descendants` also takes it for frozen while a process that it began is stopped."""
        self._child = child
        self._interval = max(timeout, SHORTEST_TIMEOUT) / PINGS_PER_TIMEOUT
        self._with_descendants = with_descendants
        self._checked = time.monotonic()
        self._since_ping = 0.0
        self._answers = 0
        self._missed_pings = 0
        self._is_frozen = False
        self._cpu_seconds = 0.0

    def is_frozen(self, is_loading: bool) -> bool:
        """Call this several times a second. It never waits, and most calls do nothing."""
        now = time.monotonic()
        self._since_ping += min(now - self._checked, LONGEST_GAP)
        self._checked = now
        if self._since_ping >= self._interval:
            self._since_ping = 0.0
            self._count_last_ping(is_loading)
            self._child.ping()
        return self._is_frozen

    def _count_last_ping(self, is_loading: bool) -> None:
        import psutil

        answers = self._child.count_answers()
        has_answered = answers > self._answers
        self._answers = answers
        with suppress(psutil.Error):  # A process has just exited.
            process = psutil.Process(self._child.process.pid)
            descendants = process.children(recursive=True) if self._with_descendants else []
            statuses = [each.status() for each in (process, *descendants)]
            times = process.cpu_times()
            cpu_seconds = times.user + times.system
            has_computed = cpu_seconds - self._cpu_seconds > COMPUTING_SHARE * self._interval
            self._cpu_seconds = cpu_seconds

            is_stopped = psutil.STATUS_STOPPED in statuses
            shows_life = has_answered or (is_loading and has_computed)
            if shows_life and not is_stopped:
                self._missed_pings = 0
            else:
                self._missed_pings += 1
            timeouts = TIMEOUTS_WHILE_LOADING if is_loading and not is_stopped else 1
            self._is_frozen = self._missed_pings >= timeouts * PINGS_PER_TIMEOUT
