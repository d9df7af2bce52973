"""Servers as child processes: how they say that they are ready, or why they exit."""

import json
import os
import select
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import IO, Any

from demask_common.errors import ExitReason, FatalError
from demask_common.tether import Tethered, answer_parent
from demask_launcher.flags import to_arguments

# The address follows. This line is all that a server writes to standard output.
READY_LINE = "demask {role} ready on "
# In a child, this variable holds the descriptor of a pipe that takes its failure as JSON.
FAILURE_PIPE = "_DEMASK_FAILURE_PIPE"
LONGEST_MESSAGE = 4000  # In characters, so that the pipe holds it before anyone reads.
STOP_SECONDS = 10


class Child(Tethered):
    """`demask COMMAND FLAGS...` as a process."""

    def __init__(
        self,
        command: str,
        flags: Mapping[str, Any],
        environment: Mapping[str, str] | None = None,
        stderr: IO[Any] | int | None = None,
        python: str = sys.executable,
    ) -> None:
        self._has_been_ready = False
        self._is_interrupted = False
        inherited = {
            name: value for name, value in os.environ.items() if not name.startswith("DEMASK_")
        }
        ours, theirs = os.pipe()
        os.set_blocking(ours, False)
        self._failure_pipe = os.fdopen(ours, "rb")
        try:
            super().__init__(
                [python, "-P", "-m", "demask_launcher", command, *to_arguments(flags)],
                {**inherited, **(environment or {}), FAILURE_PIPE: str(theirs)},
                pass_fds=[theirs],
                stdout=subprocess.PIPE,
                stderr=stderr,
                text=True,
            )
        finally:
            os.close(theirs)

    def is_starting(self) -> bool:
        """Whether `wait_ready` would have to wait."""
        assert self.process.stdout
        output = select.poll()
        output.register(self.process.stdout, select.POLLIN)
        return not output.poll(0)

    def wait_ready(self) -> str | None:
        """Returns its address, or None if it exited first."""
        assert self.process.stdout
        with self.process.stdout as output:
            line: str = output.readline()
        self._has_been_ready = bool(line)
        return line.split()[-1] if line else None

    def failure(self) -> FatalError | None:
        """What it reported before it exited. One that crashed or was killed reported nothing."""
        line = self._failure_pipe.read()
        if not line:
            return None
        report = json.loads(line)
        reason = ExitReason(report["reason"])
        return FatalError(report["message"], reason=reason, flags=report["flags"])

    def interrupt(self) -> None:
        """Begins to end it without draining."""
        if self._is_interrupted:
            return
        self._is_interrupted = True
        # A child answers its first ping as soon as it has a handler for SIGINT.
        if self._has_been_ready or self.count_answers():
            self.process.send_signal(signal.SIGINT)
            self.process.send_signal(signal.SIGCONT)
        else:  # It is still importing, and has nothing to put in order.
            self.kill()

    def stop(self) -> None:
        """Ends it without draining, and waits."""
        self.interrupt()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(STOP_SECONDS)
        self.kill()
        self.process.wait()
        self._failure_pipe.close()


def begin_as_child() -> None:
    """Does nothing unless this process is a Child."""
    if FAILURE_PIPE in os.environ:
        # This handler serves until the server installs its own.
        signal.signal(signal.SIGINT, lambda *_: sys.exit(0))
        answer_parent()


def report_failure(error: FatalError) -> None:
    """Tells the parent why this process exits, if it is a Child."""
    if descriptor := os.environ.pop(FAILURE_PIPE, None):
        message = str(error)[:LONGEST_MESSAGE]
        report = {"message": message, "reason": error.reason, "flags": error.flags}
        with suppress(BrokenPipeError):
            os.write(int(descriptor), json.dumps(report).encode())


@contextmanager
def serving(environment: Mapping[str, str] | None = None, /, **flags: Any) -> Iterator[str]:
    """Runs `demask serve` on a free port, and gives its address once it is ready."""
    child = Child("serve", {"port": 0, "log_requests": False, **flags}, environment)
    try:
        if (address := child.wait_ready()) is None:
            raise SystemExit(1)  # the server has said why
        yield address
    finally:
        child.stop()
