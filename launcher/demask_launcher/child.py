"""Servers as child processes that cannot outlive their parent."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import IO, Any

from demask_launcher.flags import to_arguments

# The address follows. This line is all that a server writes to standard output.
READY_LINE = "demask {role} ready on "
# This variable is set in a child whose standard input is a pipe that only its parent holds.
LIFELINE = "_DEMASK_LIFELINE"
STOP_SECONDS = 10


class Child:
    """`demask COMMAND FLAGS...` as a process.

    It runs in a session of its own, so that only its parent decides when it stops.
    """

    def __init__(
        self,
        command: str,
        flags: Mapping[str, Any],
        environment: Mapping[str, str] | None = None,
        stderr: IO[Any] | int | None = None,
        python: str = sys.executable,
    ) -> None:
        self._was_ready = False
        inherited = {
            name: value for name, value in os.environ.items() if not name.startswith("DEMASK_")
        }
        self.process = subprocess.Popen(
            [python, "-P", "-m", "demask_launcher", command, *to_arguments(flags)],
            env={**inherited, **(environment or {}), LIFELINE: "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stderr,
            text=True,
            start_new_session=True,
        )

    def wait_ready(self) -> str | None:
        """Returns its address, or None if it exited first."""
        assert self.process.stdout
        with self.process.stdout as output:
            line: str = output.readline()
        self._was_ready = bool(line)
        return line.split()[-1] if line else None

    def stop(self) -> None:
        """Ends it without draining, and waits."""
        assert self.process.stdin
        if self._was_ready:  # a fork of this process may hold the pipe open
            self.process.send_signal(signal.SIGINT)
        else:  # a signal could reach it in the middle of its imports
            self.process.stdin.close()
        try:
            self.process.wait(STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        self.process.stdin.close()


def exit_with_parent() -> None:
    """In a Child, acts as on Ctrl-C once the parent closes the pipe.

    Even SIGKILL makes the parent close it.
    """

    def watch() -> None:
        os.read(0, 1)
        os.kill(os.getpid(), signal.SIGINT)

    if os.environ.pop(LIFELINE, None):
        # This handler serves until the server installs its own.
        signal.signal(signal.SIGINT, lambda *_: sys.exit(0))
        threading.Thread(target=watch, daemon=True).start()


@contextmanager
def serving(**flags: Any) -> Iterator[str]:
    """Runs `demask serve` on a free port, and gives its address once it is ready."""
    child = Child("serve", {"port": 0, "log_requests": False, **flags})
    try:
        if (address := child.wait_ready()) is None:
            raise SystemExit(1)  # the server has said why
        yield address
    finally:
        child.stop()
