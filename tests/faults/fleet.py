"""Routers and shards at fixed addresses, any of which can be replaced."""

import socket
from contextlib import ExitStack

import grpc

from demask import Client
from demask.v1 import inference_pb2 as pb
from demask.v1.inference_pb2_grpc import InferenceStub
from tests.support.checkpoints import reference_flags
from tests.support.servers import Server, free_port, wait_until

SHARD_FLAGS = {
    "step_timeout": 6,
    "max_running": 24,
    # This is fewer pages than 24 answers grow to, so some requests are preempted for pages.
    "kv_tokens": 1024,
    "log_requests": False,
}
ROUTER_FLAGS = {"shard_timeout": 4, "drain_timeout": 120, "shard_wait": 120, "log_requests": False}


class Fleet(ExitStack):
    """It starts with two routers and three shards of a release."""

    def __init__(self, release):
        super().__init__()
        self._shard_ports = [free_port() for _ in range(3)]
        self._router_ports = [free_port() for _ in range(2)]
        self.router_addresses = [f"127.0.0.1:{port}" for port in self._router_ports]
        self.shards = [self._start_shard(n, release.start, drain_timeout=120) for n in range(3)]
        self.routers = [self._start_router(n, release.start) for n in range(2)]
        self._released_routers = list(self.routers)
        self._clients = [self.enter_context(Client(each)) for each in self.router_addresses]
        self._wait_until_whole()

    def replace_shard(self, index):
        """Today's shard takes its place. Streams that outlast its short drain will move."""
        self.shards[index].process.kill()
        self.shards[index].process.wait()
        wait_until(lambda: not any(client.shards()[index].ready for client in self._clients))
        self.shards[index] = self._start_shard(index, Server, drain_timeout=0.1)
        self._wait_until_whole()

    def replace_router(self, index):
        """Today's router takes the place of one that was drained, and whose streams have ended."""
        drained = self.routers[index]
        if drained in self._released_routers:
            # A router of fcdf6b4 may never exit after its drain, so Kubernetes has to kill it.
            drained.process.kill()
            drained.process.wait()
        else:
            assert drained.process.wait(150) == 0
        flags = {"caller_timeout": 5, "http_port": 0, "metrics_port": 0}
        self.routers[index] = self._start_router(index, Server, **flags)
        self._wait_until_whole()

    def stall_callers(self, index):
        """Opens uploads that stop halfway, and streams that nobody reads. None is ever closed."""
        host, port = self.routers[index].http_url.split("/")[2].split(":")
        small_window = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
        channel = grpc.insecure_channel(self.router_addresses[index], small_window)
        stub = InferenceStub(self.enter_context(channel))
        request = pb.GenerateRequest(
            token_ids=pb.TokenIds(ids=[1]),
            max_tokens=255,
            ignore_eos=True,
            drafts=True,
            decoding=pb.Decoding(rule="fixed", steps=64, block_length=64),
        )
        for _ in range(4):
            self.callback(stub.GenerateStream(request).cancel)
        for _ in range(50):
            upload = self.enter_context(socket.create_connection((host, int(port))))
            upload.sendall(
                b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 99\r\n\r\n{"
            )

    def _start_shard(self, index, start, **flags):
        flags = reference_flags("llada2", port=self._shard_ports[index], **SHARD_FLAGS, **flags)
        return self.enter_context(start("shard", **flags))

    def _start_router(self, index, start, **flags):
        shards = tuple(f"127.0.0.1:{port}" for port in self._shard_ports)
        port = self._router_ports[index]
        return self.enter_context(start("router", shard=shards, port=port, **ROUTER_FLAGS, **flags))

    def _wait_until_whole(self):
        assert all(server.address for server in (*self.shards, *self.routers))

        def is_whole(address):
            # A new connection, because an old one may still be backing off.
            with Client(address) as client:
                return all(shard.ready for shard in client.shards())

        wait_until(lambda: all(map(is_whole, self.router_addresses)))
        for client in self._clients:
            client.close()
        self._clients = [self.enter_context(Client(each)) for each in self.router_addresses]
