"""The processes behind one DiffusionLLMServing.

None is restarted: its caller wants to hear of a failure.
"""

import random
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Any

from demask_launcher.child import Child

TERMS = {
    "max_tokens": "gen_length",
    "stop_token_ids": "eos_id",
    "--mask-id": "SamplingParams.mask_id",
    "--stop-id": "SamplingParams.eos_id",
    "--tp": "tpep_size",
    "--ep": "ep_size",
}


def in_dinfer_terms(message: str) -> str:
    for ours, theirs in TERMS.items():
        message = message.replace(ours, theirs)
    return message


class Worker(Child):
    """A server whose log is passed on, and whose last line is kept to explain its exit."""

    def __init__(
        self, command: str, flags: dict[str, Any], environment: dict[str, str] | None
    ) -> None:
        super().__init__(command, flags, environment, stderr=subprocess.PIPE)
        self._role, self._last_line = command, ""
        self._reader = threading.Thread(target=self._pass_log_on, daemon=True)
        self._reader.start()

    def failure(self) -> str:
        status = self.process.wait()
        self._reader.join(1)
        line = self._last_line
        cause = line.removeprefix("Error") if line.startswith("Error: ") else ""
        return f"the {self._role} exited with status {status}{in_dinfer_terms(cause)}"

    def _pass_log_on(self) -> None:
        assert self.process.stderr
        with self.process.stderr as lines:
            for line in lines:
                self._last_line = line.strip()
                sys.stderr.write(line)


class Fleet:
    def __init__(self, ports: range, max_retries: int) -> None:
        self._ports, self._max_retries = ports, max_retries
        self._taken: set[int] = set()
        self._workers: list[Worker] = []

    def start(
        self, shard_flags: dict[str, Any], environments: list[dict[str, str]], port: int | None
    ) -> str:
        """Returns the router's address once everything is ready."""
        self._taken.add(port or 0)
        starting = [self._launch("shard", shard_flags, environment) for environment in environments]
        router_flags = {"shard": tuple(wait() for wait in starting), "port": port}
        return self._launch("router", router_flags)()

    def check(self) -> None:
        for worker in self._workers:
            if worker.process.poll() is not None:
                raise RuntimeError(worker.failure())

    def stop(self) -> None:
        while self._workers:
            self._workers.pop().stop()

    def _launch(
        self,
        command: str,
        flags: dict[str, Any],
        environment: dict[str, str] | None = None,
        attempt: int = 0,
    ) -> Callable[[], str]:
        """Starts a worker, and returns what waits for its address."""
        port = flags.get("port")
        chosen_port = self._free_port() if port is None else port
        worker = Worker(command, {**flags, "log_requests": False, "port": chosen_port}, environment)
        self._workers.append(worker)

        def wait() -> str:
            if address := worker.wait_ready():
                return address
            failure = worker.failure()
            if "cannot listen" not in failure or port is not None or attempt >= self._max_retries:
                raise RuntimeError(failure)
            self._workers.remove(worker)  # another process took the port first
            worker.stop()
            return self._launch(command, flags, environment, attempt + 1)()

        return wait

    def _free_port(self) -> int:
        for port in random.SystemRandom().sample(self._ports, min(len(self._ports), 1000)):
            if port not in self._taken:
                try:
                    socket.create_server(("127.0.0.1", port)).close()
                except OSError:
                    continue
                self._taken.add(port)
                return port
        raise RuntimeError(
            f"no free port from start_port {self._ports.start} to end_port {self._ports.stop - 1}"
        )
