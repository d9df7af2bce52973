"""The rank processes of a shard, as its front process starts and ends them."""

import asyncio
import ctypes
import logging
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from demask_common.errors import FatalError, StartupError
from demask_shard.server.link import Setup, encode, receive_async
from demask_shard.server.options import ShardConfig

log = logging.getLogger(__name__)

ENGINES = {"native": "demask_shard.server.worker", "sglang": "demask_shard.sglang_engine.worker"}
PR_SET_PDEATHSIG = 1
SHARED_MEMORY_BYTES = 512 << 20


class Rank:
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._socket, theirs = socket.socketpair()
        module = ENGINES[setup.config.options.engine]
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(theirs.fileno())],
                env=_environment(setup),
                stdin=subprocess.DEVNULL,
                stdout=sys.stderr,
                pass_fds=[theirs.fileno(), *setup.peers],
                start_new_session=True,  # away from a terminal's Ctrl-C
            )

    async def start(self, config: ShardConfig) -> Any:
        """Returns its first message, which it sends once it is warm.

        `config` adds what was found out since the process began: the commit to load.
        """
        self._reader, self._writer = await asyncio.open_unix_connection(sock=self._socket)
        self.send(replace(self._setup, config=config))
        message = await self.receive()
        if isinstance(message, StartupError):
            raise message
        return message

    def send(self, message: object) -> None:
        if not self._writer.is_closing():
            self._writer.write(encode(message))

    async def receive(self) -> Any:
        try:
            return await receive_async(self._reader)
        except EOFError:
            self._writer.close()
            status = await asyncio.to_thread(self.process.wait)
            raise FatalError(f"rank {self._setup.rank} ended with status {status}") from None


class RankGroup:
    def __init__(self, config: ShardConfig) -> None:
        options = config.options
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
            Rank(Setup(config, rank, scratch, peers)) for rank, peers in enumerate(peers_by_rank)
        ]
        for leader, follower in links:
            leader.close()
            follower.close()

    def kill(self) -> None:
        for rank in self.ranks:
            with suppress(ProcessLookupError):
                os.killpg(rank.process.pid, signal.SIGKILL)  # with any processes that it started
        for rank in self.ranks:
            rank.process.wait()
        if self._folder:
            self._folder.cleanup()


def die_with_front() -> None:
    """For an engine's process.

    It dies even in the middle of a step, so that no orphan keeps a GPU.
    """
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the front decides when draining is over
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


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
