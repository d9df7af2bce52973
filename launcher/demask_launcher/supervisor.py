"""Starts servers, and notices when they die or freeze, for `demask serve` and for dInfer's class.

A supervisor has no thread or event loop of its own. Its owner calls `poll` several times a second.
"""

import logging
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import IO, Any

from demask_common.errors import ExitReason, FatalError
from demask_launcher.child import Child
from demask_shard.server.options import ShardOptions
from demask_shard.server.pulse import Pulse

log = logging.getLogger(__name__)

POLL_SECONDS = 0.1
# The delay before a restart, in seconds, doubles until a server lives for HEALTHY_SECONDS.
FIRST_DELAY, LONGEST_DELAY = 0.5, 30.0
HEALTHY_SECONDS = 60.0
SHORTEST_SILENCE = 5.0  # a router may take a second or two to reconnect


@dataclass(frozen=True, kw_only=True)
class Policy:
    restarts: bool  # Without restarts, any exit is raised.
    choose_port: Callable[[], int] = lambda: 0  # For a server whose flags give none.
    port_retries: int = 0  # Another process may take the chosen port first.
    relays_logs: bool = False  # Through sys.stderr, which a notebook replaces.


class ServerExitedError(Exception):
    """A server has exited and will not be replaced. `failure` is what it reported, if anything."""

    def __init__(self, command: str, status: int, failure: FatalError | None) -> None:
        super().__init__(f"the {command} exited with status {status}")
        self.status = status
        self.failure = failure


class Supervised:
    """One server, and its successors."""

    def __init__(
        self, command: str, flags: Mapping[str, Any], environment: Mapping[str, str], policy: Policy
    ) -> None:
        self.address: str | None = None  # Of the last process that became ready.
        self.is_ready = False
        self.timeout: float = max(
            flags.get("step_timeout", ShardOptions.step_timeout), SHORTEST_SILENCE
        )
        self._command = command
        self._flags = flags
        self._environment = environment
        self._policy = policy
        self._port_retries = policy.port_retries if flags.get("port") is None else 0
        self._delay = FIRST_DELAY
        self._ready_since = 0.0
        self._restart_at: float | None = None
        self._next_port: int | None = None
        self._exit: ServerExitedError | None = None
        self._hang: FatalError | None = None
        self._owes_reload = False
        self._launch(flags.get("port"))

    def poll(self) -> None:
        """Takes the next step of its life, if one is due."""
        if self._exit:
            raise self._exit
        if self._restart_at is not None:
            if time.monotonic() >= self._restart_at:
                self._restart_at = None
                self._launch(self._next_port)
        elif self.child.process.poll() is not None:
            self._handle_exit()
        elif self._pulse.is_frozen(is_loading=not self.is_ready):
            self.kill_as_hung()
        elif self._awaits_address and not self.child.is_starting():
            self._read_address()
        elif self.is_ready and self._owes_reload:
            self._owes_reload = False
            self.child.process.send_signal(signal.SIGHUP)

    def reload(self) -> None:
        """Sends it SIGHUP, so that it reads its keys again.

        The signal waits until the server is ready. Earlier, it might have no handler.
        """
        self._owes_reload = True

    def kill_as_hung(self) -> None:
        """A server that hangs cannot end itself, and a shard would keep its GPUs."""
        if self._hang is None:
            message = f"the {self._command}'s process has been silent for {self.timeout:g} s"
            log.warning("%s; killing it", message)
            self._hang = FatalError(message, reason=ExitReason.HUNG)
            self.child.kill()

    def stop(self) -> None:
        self.child.stop()
        assert self.child.process.stdout
        self.child.process.stdout.close()
        if self._relay:
            self._relay.join(1)

    def _launch(self, port: int | None) -> None:
        flags = {**self._flags, "port": self._policy.choose_port() if port is None else port}
        stderr = subprocess.PIPE if self._policy.relays_logs else None
        self.child = Child(self._command, flags, self._environment, stderr)
        self._pulse = Pulse(self.child, self.timeout)
        self._awaits_address = True
        self._owes_reload = False
        self._hang = None
        self._relay = None
        if lines := self.child.process.stderr:
            self._relay = threading.Thread(target=_relay_log, args=[lines], daemon=True)
            self._relay.start()

    def _read_address(self) -> None:
        self._awaits_address = False
        if address := self.child.wait_ready():
            self.address = address
            self.is_ready = True
            self._ready_since = time.monotonic()

    def _handle_exit(self) -> None:
        status = self.child.process.returncode
        failure = self._hang or self.child.failure()
        reason = failure.reason if failure else ExitReason.OTHER
        self.stop()
        if reason is ExitReason.CANNOT_LISTEN and self._port_retries > 0:
            self._port_retries -= 1
            self._launch(None)
        # Only a hang is worth another try at the first start. Any other failure would repeat.
        elif self._policy.restarts and (self.address or reason is ExitReason.HUNG):
            self._plan_restart(status)
        else:
            self._exit = ServerExitedError(self._command, status, failure)
            raise self._exit

    def _plan_restart(self, status: int) -> None:
        """A successor takes the same port if it can, so that pinned requests find it."""
        now = time.monotonic()
        self._next_port = None
        if self.is_ready and self.address:
            self._next_port = int(self.address.rpartition(":")[2])
            if now - self._ready_since > HEALTHY_SECONDS:
                self._delay = FIRST_DELAY
        name = f"{self._command} {self.address}" if self.address else f"a {self._command}"
        log.warning("%s exited with status %d; restarting it in %g s", name, status, self._delay)
        self.is_ready = False
        self._restart_at = now + self._delay
        self._delay = min(2 * self._delay, LONGEST_DELAY)


class Supervisor:
    def __init__(self, policy: Policy) -> None:
        self.servers: list[Supervised] = []
        self._policy = policy
        self._lock = threading.Lock()  # dInfer's callers may generate in several threads.

    def start(
        self, command: str, flags: Mapping[str, Any], environment: Mapping[str, str]
    ) -> Supervised:
        """Returns at once. The server has an address after some later `poll`."""
        server = Supervised(command, flags, environment, self._policy)
        self.servers.append(server)
        return server

    def poll(self) -> None:
        """Raises ServerExitedError, now and from now on, for a server that is not replaced."""
        with self._lock:
            for server in self.servers:
                server.poll()

    @property
    def all_have_started(self) -> bool:
        return all(server.address for server in self.servers)

    def reload(self) -> None:
        for server in self.servers:
            server.reload()

    def stop(self) -> None:
        """Ends every server without draining, the last to start first, and waits."""
        with self._lock:
            servers, self.servers = self.servers[::-1], []
        for server in servers:
            server.child.interrupt()
        for server in servers:
            server.stop()


def _relay_log(lines: IO[str]) -> None:
    with lines:
        for line in lines:
            sys.stderr.write(line)
