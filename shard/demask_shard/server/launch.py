"""The rank processes of a shard, as its front process starts and ends them."""

import asyncio
import logging
import os
import shutil
import socket
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from demask_common.errors import FatalError
from demask_common.tether import Tethered
from demask_shard.server.link import Setup, encode, receive_async
from demask_shard.server.options import ShardConfig
from demask_shard.server.pulse import Pulse

log = logging.getLogger(__name__)

ENGINES = {"native": "demask_shard.server.worker", "sglang": "demask_shard.sglang_engine.worker"}
RANK_MAIN = "demask_shard.server.rank_main"
SHARED_MEMORY_BYTES = 512 << 20


class LinkedProcess(Tethered):
    """A process that runs a module's `main`, with a link to this one."""

    def __init__(
        self, name: str, module: str, environment: Mapping[str, str], sockets: Sequence[int] = ()
    ) -> None:
        self._name = name
        self._socket, theirs = socket.socketpair()
        with theirs:
            super().__init__(
                [sys.executable, "-P", "-m", RANK_MAIN, module, str(theirs.fileno())],
                environment,
                pass_fds=[theirs.fileno(), *sockets],
                stdout=sys.stderr,
            )

    async def connect(self) -> None:
        self._reader, self._writer = await asyncio.open_unix_connection(sock=self._socket)

    def send(self, message: object) -> None:
        if not self._writer.is_closing():
            self._writer.write(encode(message))

    async def receive(self) -> Any:
        """Raises FatalError if the process sends one, or exits."""
        try:
            message = await receive_async(self._reader)
        except EOFError:
            self._writer.close()
            status = await asyncio.to_thread(self.process.wait)
            raise FatalError(f"{self._name} ended with status {status}") from None
        if isinstance(message, FatalError):
            raise message
        return message


class Rank(LinkedProcess):
    def __init__(self, setup: Setup, module: str) -> None:
        super().__init__(f"rank {setup.rank}", module, _environment(setup), setup.peers)
        self._setup = setup
        self.pulse = Pulse(self, setup.config.options.step_timeout, with_descendants=True)

    async def start(self, config: ShardConfig) -> Any:
        """Returns its first message, which it sends once it is warm.

        `config` adds what was found out since the process began: the commit to load.
        """
        await self.connect()
        self.send(replace(self._setup, config=config))
        return await self.receive()


class RankGroup:
    def __init__(self, config: ShardConfig, module: str | None = None) -> None:
        """The ranks run the engine's module, unless another is given."""
        options = config.options
        module = module or ENGINES[options.engine]
        if options.tp > 1 and options.device != "cpu":
            _check_shared_memory()
        processes = options.tp if options.engine == "native" else 1  # SGLang starts its own ranks
        needs_folder = options.tp > 1 or options.engine != "native"
        self._folder = tempfile.TemporaryDirectory(prefix="demask-") if needs_folder else None
        scratch = self._folder.name if self._folder else ""

        # Rank 0 has a link to each other rank.
        links = [socket.socketpair() for _ in range(processes - 1)]
        peers_by_rank = [[leader.fileno() for leader, _ in links]]
        peers_by_rank += [[follower.fileno()] for _, follower in links]
        self.ranks = [
            Rank(Setup(config, rank, scratch, peers), module)
            for rank, peers in enumerate(peers_by_rank)
        ]
        for leader, follower in links:
            leader.close()
            follower.close()

    def kill(self) -> None:
        for rank in self.ranks:
            rank.kill()
        for rank in self.ranks:
            rank.process.wait()
        if self._folder:
            self._folder.cleanup()


def _check_shared_memory() -> None:
    """Only a warning: NCCL needs little of it where the GPUs reach each other directly."""
    if not Path("/dev/shm").is_dir():
        return
    size = shutil.disk_usage("/dev/shm").total
    if size < SHARED_MEMORY_BYTES:
        log.warning(
            "/dev/shm holds only %d MiB, and NCCL may fail with less than %d. "
            "In Kubernetes, mount an emptyDir with 'medium: Memory' at /dev/shm; "
            "in Docker, pass --shm-size=1g",
            size >> 20,
            SHARED_MEMORY_BYTES >> 20,
        )


def _environment(setup: Setup) -> dict[str, str]:
    options = setup.config.options
    defaults = {"TORCH_BLAS_PREFER_CUBLASLT": "1"} if options.engine == "native" else {}
    if options.tp == 1:
        return defaults | dict(os.environ)
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    defaults |= {
        # All ranks are on this machine, and nothing outside should reach them.
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
        "OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // options.tp)),
    }
    if options.ranks_share_gpu:  # NCCL allows that only to ranks that it takes for different hosts
        defaults |= {"NCCL_HOSTID": f"rank-{setup.rank}", "NCCL_IB_DISABLE": "1"}
    return defaults | dict(os.environ)
