"""Child processes that cannot outlive their parent, and that answer its pings.

A child's standard input is a pipe, its lifeline, whose other end only the parent holds. The parent
asks Linux to send SIGKILL to the child's process group when that end closes. So the child has
nothing to do: it may be stopped, stuck or still importing, and its own children die with it.
PR_SET_PDEATHSIG would need the child's help, reach no grandchild, and fire when the thread that
started the child ends.
"""

import fcntl
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

PING_SOCKET = "_DEMASK_PING_SOCKET"  # This variable holds the child's descriptor.

_lifelines: set[int] = set()  # The descriptors of this process's ends.


def _drop_lifelines() -> None:
    """A fork of the parent, such as a data loader's worker, must not keep the children alive."""
    while _lifelines:
        os.close(_lifelines.pop())


os.register_at_fork(after_in_child=_drop_lifelines)


class Tethered:
    """A process in a session of its own, away from a terminal's Ctrl-C.

    Its program should call `answer_parent` early. `options` are those of `subprocess.Popen`.
    """

    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        pass_fds: Sequence[int] = (),
        **options: Any,
    ) -> None:
        stdin, self._lifeline = os.pipe()
        _lifelines.add(self._lifeline)
        self._pings, theirs = socket.socketpair()
        self._pings.setblocking(False)
        self._is_cut = False
        self._answers = 0  # All that have been read from the socket so far.
        try:
            self.process = subprocess.Popen(
                command,
                env={**environment, PING_SOCKET: str(theirs.fileno())},
                stdin=stdin,
                pass_fds=[theirs.fileno(), *pass_fds],
                start_new_session=True,
                **options,
            )
            if sys.platform == "linux":
                fcntl.fcntl(stdin, fcntl.F_SETOWN, -self.process.pid)
                fcntl.fcntl(stdin, fcntl.F_SETSIG, signal.SIGKILL)
                fcntl.fcntl(stdin, fcntl.F_SETFL, os.O_ASYNC)
        except BaseException:
            self._cut()
            raise
        finally:
            os.close(stdin)
            theirs.close()

    def ping(self) -> None:
        with suppress(OSError):  # It has exited, or has many pings to read.
            self._pings.send(b"?")

    def count_answers(self) -> int:
        """How many it has given in all. Its first answer needs no ping."""
        with suppress(OSError):  # There is no new one.
            self._answers += len(self._pings.recv(4096))
        return self._answers

    def kill(self) -> None:
        """Ends it and any processes that it started, without waiting."""
        if self._is_cut:
            return
        with suppress(ProcessLookupError, PermissionError):  # The group is gone, or only zombies.
            os.killpg(self.process.pid, signal.SIGKILL)
        self._cut()

    def _cut(self) -> None:
        self._is_cut = True
        self._pings.close()
        if self._lifeline in _lifelines:
            _lifelines.remove(self._lifeline)
            os.close(self._lifeline)


def answer_parent() -> None:
    """In a tethered process, starts a thread that sleeps until it is pinged."""
    if descriptor := os.environ.pop(PING_SOCKET, None):
        pings = socket.socket(fileno=int(descriptor))
        pings.set_inheritable(False)
        threading.Thread(target=_answer, args=[pings], name="pings", daemon=True).start()


def _answer(pings: socket.socket) -> None:
    with suppress(ConnectionError):
        pings.sendall(b"!")
        while pings.recv(4096):
            pings.sendall(b"!")
    # The parent died before it could ask the kernel, or this system is not Linux.
    os.killpg(os.getpgrp(), signal.SIGKILL)
