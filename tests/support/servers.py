"""Real servers, as child processes on loopback."""

import asyncio
import os
import random
import re
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property

import grpc
import psutil
from grpc_health.v1 import health_pb2, health_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

from demask import AsyncClient, Client, DemaskError
from demask.v1 import shard_pb2, shard_pb2_grpc
from demask_launcher.child import Child
from demask_launcher.flags import to_arguments

DEMASK = [sys.executable, "-m", "demask_launcher"]


class Server(Child):
    def __init__(self, command, environment=None, python=sys.executable, **flags):
        self._log = tempfile.NamedTemporaryFile("a")  # noqa: SIM115
        device = {} if command == "router" else {"device": "cpu"}
        super().__init__(command, {"port": 0, **device, **flags}, environment, self._log, python)

    @cached_property
    def address(self):
        address = self.wait_ready()
        assert address, self.log
        return address

    @property
    def log(self):
        with open(self._log.name) as file:  # noqa: PTH123
            return file.read()

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def load(self):
        with grpc.insecure_channel(self.address) as channel:
            return next(
                shard_pb2_grpc.ShardStub(channel).WatchLoad(
                    shard_pb2.WatchLoadRequest(), timeout=10
                )
            )

    def fingerprint(self):
        with grpc.insecure_channel(self.address) as channel:
            stub = shard_pb2_grpc.ShardStub(channel)
            return stub.Describe(shard_pb2.DescribeRequest(), timeout=10).fingerprint

    def wait_idle(self):
        wait_until(
            lambda: (
                (load := self.load()).running
                == load.waiting
                == load.total_pages - load.free_pages
                == 0
            )
        )

    @contextmanager
    def engine_frozen(self):
        """The shard goes on answering calls, but takes no step."""
        with frozen(self.descendants()[0]):
            yield

    @property
    def http_url(self):
        return self.address and re.search(r"OpenAI API on ([^\s\"]+)", self.log)[1]

    @property
    def metrics_address(self):
        return re.search(r"metrics on http://([^\s\"/]+)", self.log)[1]

    def metrics(self):
        """Needs metrics_port=0. Returns the samples by name, with their labels' values appended.

        They are summed over the models.
        """
        url = f"http://{self.metrics_address}/metrics"
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as page:
            families = text_string_to_metric_families(page.read().decode())
        totals = {}
        for sample in (sample for family in families for sample in family.samples):
            values = [value for label, value in sample.labels.items() if label != "model"]
            name = " ".join([sample.name, *values])
            totals[name] = totals.get(name, 0) + sample.value
        return totals

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
        print(self.log)  # pytest shows it for a test that failed
        self._log.close()


class Stack(ExitStack):
    """A router in front of shards, and a client of it."""

    def __init__(self, shards=1, router_flags=None, environment=None, **shard_flags):
        super().__init__()
        with ExitStack() as starting:
            self.shards = [
                starting.enter_context(Server("shard", environment, **shard_flags))
                for _ in range(shards)
            ]
            addresses = tuple(shard.address for shard in self.shards)
            self.router = starting.enter_context(
                Server("router", environment, shard=addresses, **(router_flags or {}))
            )
            self.shard, self.address = self.shards[0], self.router.address
            wait_until(lambda: self.router.log.count("is ready") == shards)
            self.client = starting.enter_context(Client(self.address))
            self.push(starting.pop_all())

    def busy_shard(self):
        wait_until(
            lambda: any(
                shard.process.poll() is None and shard.load().running for shard in self.shards
            )
        )
        return next(
            shard for shard in self.shards if shard.process.poll() is None and shard.load().running
        )

    def generate_all(self, requests):
        return generate_all(self.address, requests)


@contextmanager
def frozen(process):
    process.suspend()
    try:
        yield
    finally:
        with suppress(psutil.NoSuchProcess):
            process.resume()


def free_port():
    """A port below the range that the system hands out.

    So no other test's connection takes it meanwhile.
    """
    while True:
        port = random.SystemRandom().randrange(20000, 30000)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def generate_all(address, requests, **connection):
    """Sends (prompt, options) pairs all at once. Returns a Reply or a DemaskError for each."""

    async def send(client, prompt, options):
        try:
            return await client.generate(prompt, **options)
        except DemaskError as error:
            return error

    async def send_all():
        async with AsyncClient(address, **connection) as client:
            return await asyncio.gather(*(send(client, *request) for request in requests))

    return asyncio.run(send_all())


def run_demask(command, *arguments, environment=None, stdin=None, **flags):
    line = [*DEMASK, command, *to_arguments(flags), *arguments]
    return subprocess.run(
        line, env=os.environ | (environment or {}), input=stdin, capture_output=True, timeout=120
    )


def is_serving(address, service=""):
    """None if nothing answers."""
    with grpc.insecure_channel(address) as channel:
        try:
            reply = health_pb2_grpc.HealthStub(channel).Check(
                health_pb2.HealthCheckRequest(service=service), timeout=5
            )
        except grpc.RpcError:
            return None
    return reply.status == health_pb2.HealthCheckResponse.SERVING


def all_gone(processes):
    def gone(process):
        try:
            return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(gone, processes))


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)


def user(content):
    return [{"role": "user", "content": content}]
