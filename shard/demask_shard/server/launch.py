"""The rank processes of a shard, as its front process starts and ends them."""

import asyncio
import logging
import os
import shutil
import socket
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from demask_common.cores import usable_cores
from demask_common.errors import FatalError
from demask_common.tether import Tethered
from demask_shard.parallel.store import Store
from demask_shard.server.link import Setup, encode, receive_async
from demask_shard.server.nodes.meeting import Meeting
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
            # If the process left bytes unread, asyncio would log that reset as an unseen error.
            with suppress(ConnectionError):
                await self._writer.wait_closed()
            status = await asyncio.to_thread(self.process.wait)
            raise FatalError(f"{self._name} ended with status {status}") from None
        if isinstance(message, FatalError):
            raise message
        return message


class Rank(LinkedProcess):
    def __init__(self, setup: Setup, module: str, environment: Mapping[str, str]) -> None:
        sockets = list(setup.peers)
        if setup.store and setup.store.listening is not None:
            sockets.append(setup.store.listening)
        super().__init__(f"rank {setup.rank}", module, environment, sockets)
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
    """The ranks on this host."""

    def __init__(
        self, config: ShardConfig, module: str | None = None, meeting: Meeting | None = None
    ) -> None:
        """The ranks run the engine's module, unless another is given."""
        options = config.options
        module = module or ENGINES[options.engine]
        if config.ranks_per_node > 1 and options.device != "cpu":
            _check_shared_memory()
        # SGLang starts its own ranks.
        own = config.ranks_of(config.nodes.node_rank) if options.engine == "native" else range(1)
        needs_folder = options.tp > 1 or options.engine != "native"
        self._folder = tempfile.TemporaryDirectory(prefix="demask-") if needs_folder else None
        scratch = self._folder.name if self._folder else ""

        self.ranks = []
        for rank, sockets in _sockets_by_rank(own, meeting).items():
            for each in sockets:
                each.setblocking(True)
            peers = [each.fileno() for each in sockets]
            setup = Setup(config, rank, scratch, peers, _store_for(rank, config, meeting))
            self.ranks.append(Rank(setup, module, _environment(setup, meeting)))
            for each in sockets:
                each.close()
        if meeting and meeting.listening:
            meeting.listening.close()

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


def _sockets_by_rank(own: range, meeting: Meeting | None) -> dict[int, list[socket.socket]]:
    """Rank 0 has a link to each other rank."""
    if meeting and own.start:
        return {rank: [meeting.sockets[rank]] for rank in own}
    sockets = {0: list(meeting.sockets.values()) if meeting else []}
    for rank in own[1:]:
        leader, follower = socket.socketpair()
        sockets[0].append(leader)
        sockets[rank] = [follower]
    return sockets


def _store_for(rank: int, config: ShardConfig, meeting: Meeting | None) -> Store | None:
    if meeting is None:
        return None
    listening = meeting.listening.fileno() if meeting.listening and rank == 0 else None
    return Store(*config.nodes.leader, listening)


def _environment(setup: Setup, meeting: Meeting | None) -> dict[str, str]:
    options = setup.config.options
    defaults = {"TORCH_BLAS_PREFER_CUBLASLT": "1"} if options.engine == "native" else {}
    if options.device != "cuda":
        # By default OpenMP's threads spin as they wait, which nearly stops a shard on shared cores.
        defaults["OMP_WAIT_POLICY"] = "PASSIVE"
    if options.tp == 1:
        return defaults | dict(os.environ)
    # If all ranks are on this machine, nothing outside should reach them.
    interface = _interface_with(meeting.own_ip if meeting else None)
    defaults |= {
        "GLOO_SOCKET_IFNAME": interface,
        "NCCL_SOCKET_IFNAME": f"={interface}" if meeting else interface,  # "=" rules out prefixes.
        "OMP_NUM_THREADS": str(max(1, usable_cores() // setup.config.ranks_per_node)),
    }
    if options.ranks_share_gpu:  # NCCL allows that only to ranks that it takes for different hosts
        defaults |= {"NCCL_HOSTID": f"rank-{setup.rank}", "NCCL_IB_DISABLE": "1"}
    return defaults | dict(os.environ)


def _interface_with(ip: str | None) -> str:
    """The name of the network interface that has this address, or else loopback's."""
    import psutil  # A router imports this module, and runs without psutil.

    for name, addresses in psutil.net_if_addrs().items() if ip else ():
        if any(each.address == ip for each in addresses):
            return name
    return "lo0" if sys.platform == "darwin" else "lo"
