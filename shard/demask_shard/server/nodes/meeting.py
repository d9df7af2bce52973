"""The nodes join node 0 at --dist-init-addr, before any rank starts.

Every rank on another host gets a connection of its own, which its front opens and hands over.
"""

import asyncio
import hmac
import logging
import secrets
import socket
from dataclasses import dataclass, fields
from importlib.metadata import version

from demask.v1 import group_pb2 as pb
from demask_common.errors import StartupError
from demask_common.sockets import listening_sockets
from demask_shard.engine.options import EngineOptions
from demask_shard.server.nodes.connection import Connection
from demask_shard.server.nodes.heartbeats import Heartbeats
from demask_shard.server.options import ShardConfig

log = logging.getLogger(__name__)

HANDSHAKE_SECONDS = 5
RETRY_SECONDS = 0.5
MOST_HANDSHAKES = 64  # at a time. Further callers wait in the kernel's queue.
# Paths may differ from host to host, and the ranks compare the files themselves.
OWN_OPTIONS = ("model", "revision", "adapter", "gpu_memory_fraction")


@dataclass
class Meeting:
    """What a node's ranks need to reach those of the others."""

    sockets: dict[int, socket.socket]  # On node 0, to each rank elsewhere. Otherwise, of each own.
    own_ip: str  # on the network between the nodes
    listening: socket.socket | None = None  # Node 0's port, which torch.distributed takes over.


async def meet(config: ShardConfig, heartbeats: Heartbeats) -> Meeting:
    """Waits for as long as it takes, since a host may still be fetching its image."""
    if config.nodes.node_rank:
        return await _join(config, heartbeats)
    return await Reception(config, heartbeats).gather()


class Reception:
    """Node 0's side. It admits each node and each rank once."""

    def __init__(self, config: ShardConfig, heartbeats: Heartbeats) -> None:
        self._config = config
        self._heartbeats = heartbeats
        self._nodes: set[int] = set()
        self._sockets: dict[int, socket.socket] = {}
        self._is_complete = asyncio.Event()
        self._places = asyncio.Semaphore(MOST_HANDSHAKES)

    async def gather(self) -> Meeting:
        nodes = self._config.nodes
        listening = await _listen(*nodes.leader)
        log.info("waiting for %d more node(s) on %s", nodes.nnodes - 1, nodes.dist_init_addr)
        if not nodes.dist_key:
            log.warning("without DEMASK_DIST_KEY, whoever reaches that port first can be a node")
        async with asyncio.TaskGroup() as handshakes:
            accepting = handshakes.create_task(self._accept(listening, handshakes))
            await self._is_complete.wait()
            accepting.cancel()
        own_ip = next(iter(self._sockets.values())).getsockname()[0]
        return Meeting(self._sockets, own_ip, listening)

    async def _accept(self, listening: socket.socket, handshakes: asyncio.TaskGroup) -> None:
        while True:
            await self._places.acquire()
            connected, address = await asyncio.get_running_loop().sock_accept(listening)
            handshakes.create_task(self._admit(connected, address[0]))

    async def _admit(self, connected: socket.socket, ip: str) -> None:
        nonce = secrets.token_bytes()
        try:
            connection = Connection(connected)
            connection.send(pb.Challenge(nonce=nonce))
            join = await connection.receive(pb.Join, HANDSHAKE_SECONDS)
            if refusal := self._refusal(join, nonce):
                connection.send(pb.Welcome(refusal=refusal))
                raise ConnectionError(refusal)
            connection.send(pb.Welcome(proof=_proof(self._config, b"welcome", nonce, join.nonce)))
        except OSError as error:
            log.warning("a caller from %s was not admitted: %s", ip, str(error) or "it was silent")
            connected.close()
            return
        finally:
            self._places.release()

        if not join.HasField("rank"):
            log.info("node %d has joined from %s", join.node_rank, ip)
            self._nodes.add(join.node_rank)
            self._heartbeats.add(join.node_rank, connection)
            return
        self._sockets[join.rank] = connected
        if len(self._sockets) == self._config.options.tp - self._config.ranks_per_node:
            self._is_complete.set()

    def _refusal(self, join: pb.Join, nonce: bytes) -> str | None:
        config = self._config
        if not hmac.compare_digest(join.proof, _proof(config, b"join", nonce, join.nonce)):
            return "its DEMASK_DIST_KEY is not node 0's"
        for name, ours in _shared_settings(config).items():
            if (theirs := join.settings.get(name)) != ours:
                return f"it has {name} {theirs!r:.80}, and node 0 has {ours!r}"
        if not 0 < join.node_rank < config.nodes.nnodes:
            return f"there is no node {join.node_rank}"
        if not join.HasField("rank"):
            return "that --node-rank has joined already" if join.node_rank in self._nodes else None
        is_its_own = join.node_rank in self._nodes and join.rank in config.ranks_of(join.node_rank)
        if not is_its_own or join.rank in self._sockets:
            return f"rank {join.rank} is not free for it"
        return None


async def _listen(host: str, port: int) -> socket.socket:
    """A pod's own name may take a while to appear in the DNS."""
    has_logged = False
    while True:
        try:
            await asyncio.get_running_loop().getaddrinfo(host, port)
            break
        except socket.gaierror as error:
            if not has_logged:
                log.info("waiting for the name %s to resolve: %s", host, error.strerror)
            has_logged = True
            await asyncio.sleep(RETRY_SECONDS)
    listening, *others = listening_sockets(host, port)
    for other in others:
        other.close()
    listening.setblocking(False)
    return listening


async def _join(config: ShardConfig, heartbeats: Heartbeats) -> Meeting:
    nodes = config.nodes
    logged = None
    while True:
        try:
            own = await _connect(config, rank=None)
            break
        except OSError as error:
            if (problem := str(error) or "it is silent") != logged:
                log.info("waiting for node 0 at %s: %s", nodes.dist_init_addr, problem)
            logged = problem
            await asyncio.sleep(RETRY_SECONDS)
    heartbeats.add(0, own)

    sockets = {}
    try:
        for rank in config.ranks_of(nodes.node_rank):
            sockets[rank] = (await _connect(config, rank)).socket
    except OSError as error:
        raise StartupError(f"lost node 0 while joining it: {error!r}") from None
    return Meeting(sockets, own_ip=own.socket.getsockname()[0])


async def _connect(config: ShardConfig, rank: int | None) -> Connection:
    connection = await Connection.open(*config.nodes.leader, timeout=HANDSHAKE_SECONDS)
    nonce = secrets.token_bytes()
    try:
        challenge = await connection.receive(pb.Challenge, HANDSHAKE_SECONDS)
        join = pb.Join(
            node_rank=config.nodes.node_rank,
            rank=rank,
            settings=_shared_settings(config),
            nonce=nonce,
            proof=_proof(config, b"join", challenge.nonce, nonce),
        )
        connection.send(join)
        welcome = await connection.receive(pb.Welcome, HANDSHAKE_SECONDS)
    except OSError:
        connection.socket.close()
        raise
    if welcome.refusal:
        raise StartupError(f"node 0 has refused this node: {welcome.refusal}")
    if not hmac.compare_digest(welcome.proof, _proof(config, b"welcome", challenge.nonce, nonce)):
        raise StartupError(f"the server at {config.nodes.dist_init_addr} lacks DEMASK_DIST_KEY")
    return connection


def _proof(config: ShardConfig, purpose: bytes, leader_nonce: bytes, own_nonce: bytes) -> bytes:
    key = (config.nodes.dist_key or "").encode(errors="replace")
    return hmac.digest(key, purpose + leader_nonce + own_nonce, "sha256")


def _shared_settings(config: ShardConfig) -> dict[str, str]:
    settings = {"release": version("demask"), "--nnodes": str(config.nodes.nnodes)}
    for field in fields(EngineOptions):
        if field.name not in OWN_OPTIONS:
            settings[f"--{field.name.replace('_', '-')}"] = str(getattr(config.options, field.name))
    return settings
