"""The processes behind one DiffusionLLMServing.

None is restarted: its caller wants to hear of a failure.
"""

import random
import socket
import time
from typing import Any

from demask_launcher.dinfer.names import with_parameters
from demask_launcher.supervisor import POLL_SECONDS, Policy, ServerExitedError, Supervisor


class Fleet:
    def __init__(self, ports: range, max_retries: int, admin_key: str | None) -> None:
        # A key is no flag, which any user of the machine could read.
        self._secrets = {"DEMASK_ADMIN_KEY": admin_key} if admin_key else {}
        self._ports = ports
        self._taken: set[int] = set()
        policy = Policy(
            restarts=False, choose_port=self._free_port, port_retries=max_retries, relays_logs=True
        )
        self._supervisor = Supervisor(policy)

    def start(
        self, shard_flags: dict[str, Any], environments: list[dict[str, str]], port: int | None
    ) -> str:
        """Returns the router's address once everything is ready."""
        self._taken.add(port or 0)
        quiet = {"log_requests": False}
        shards = [
            self._supervisor.start("shard", shard_flags | quiet, environment | self._secrets)
            for environment in environments
        ]
        self._wait_until_started()
        addresses = tuple(shard.address for shard in shards)
        router = self._supervisor.start(
            "router", {"shard": addresses, "port": port, **quiet}, self._secrets
        )
        self._wait_until_started()
        assert router.address
        return router.address

    def check(self) -> None:
        """Raises RuntimeError if a server has exited."""
        try:
            self._supervisor.poll()
        except ServerExitedError as error:
            failure = error.failure
            cause = f": {with_parameters(str(failure), failure.flags)}" if failure else ""
            raise RuntimeError(f"{error}{cause}") from None

    def stop(self) -> None:
        self._supervisor.stop()

    def _wait_until_started(self) -> None:
        while not self._supervisor.all_have_started:
            time.sleep(POLL_SECONDS)
            self.check()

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
