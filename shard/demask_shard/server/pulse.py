"""Tells a frozen child process from one that is idle, waiting or slow.

psutil is imported only where it is used, because a router runs without it.
"""

import time
from contextlib import suppress

from demask_common.tether import Tethered

SHORTEST_TIMEOUT = 2.0  # Seconds. A busy machine may keep a healthy process waiting for less.
PINGS_PER_TIMEOUT = 4
LONGEST_GAP = 0.5  # Of a longer time between two checks, the rest is the parent's own pause.
# Native code may hold the GIL for long while it loads, so that no ping is answered. While the
# system sees the process work, it has this many timeouts.
TIMEOUTS_AT_WORK = 20
WORKING_CPU_SHARE = 0.05


class Pulse:
    """A process is frozen when it has answered no ping for a timeout.

    One that waits for a disk, a download, a compiler or another rank still answers.
    """

    def __init__(self, child: Tethered, timeout: float, with_descendants: bool = False) -> None:
        """`with_descendants` also takes it for frozen while a process that it began is stopped."""
        self._child = child
        self._interval = max(timeout, SHORTEST_TIMEOUT) / PINGS_PER_TIMEOUT
        self._with_descendants = with_descendants
        self._checked = time.monotonic()
        self._since_ping = 0.0
        self._missed_pings = 0.0
        self._cpu_seconds = 0.0
        self._bytes_read = 0

    def is_frozen(self, is_loading: bool) -> bool:
        """Call this several times a second. It never waits, and most calls do nothing."""
        now = time.monotonic()
        self._since_ping += min(now - self._checked, LONGEST_GAP)
        self._checked = now
        if self._since_ping >= self._interval:
            self._since_ping = 0.0
            self._count_ping(is_loading)
            self._child.ping()
        return self._missed_pings >= PINGS_PER_TIMEOUT

    def _count_ping(self, is_loading: bool) -> None:
        import psutil

        with suppress(psutil.Error):  # A process has just exited.
            is_working = is_loading and self._is_working()
            if self._child.has_answered() and not self._has_stopped_descendant():
                self._missed_pings = 0
            else:
                self._missed_pings += 1 / TIMEOUTS_AT_WORK if is_working else 1

    def _is_working(self) -> bool:
        """Whether it has computed or read since the last ping, or now waits for a core or disk."""
        import psutil

        process = psutil.Process(self._child.process.pid)
        times = process.cpu_times()
        cpu_seconds = times.user + times.system
        bytes_read = process.io_counters().read_chars if psutil.LINUX else 0
        has_computed = cpu_seconds - self._cpu_seconds > WORKING_CPU_SHARE * self._interval
        has_read = bytes_read > self._bytes_read
        self._cpu_seconds, self._bytes_read = cpu_seconds, bytes_read
        is_waiting = process.status() in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)
        return has_computed or has_read or is_waiting

    def _has_stopped_descendant(self) -> bool:
        import psutil

        if not self._with_descendants:
            return False
        descendants = psutil.Process(self._child.process.pid).children(recursive=True)
        return any(each.status() == psutil.STATUS_STOPPED for each in descendants)
