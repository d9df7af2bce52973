import sys
from contextlib import ExitStack

from demask import Client
from tests.support.servers import Server, free_port, generate_all, wait_until

DIST_KEY = {"DEMASK_DIST_KEY": "shared by the nodes"}


class TwoNodes(ExitStack):
    """A shard on two nodes, behind a router that may have other shards too."""

    def __init__(self, ip="127.0.0.1", python=sys.executable, others=(), environment=None, **flags):
        super().__init__()
        flags = {"tp": 2, "nnodes": 2, "dist_init_addr": f"{ip}:{free_port()}"} | flags
        environment = DIST_KEY | (environment or {})
        with ExitStack() as starting:
            self.second = starting.enter_context(
                Server("shard", environment, str(python), node_rank=1, **flags)
            )
            self.first = starting.enter_context(Server("shard", environment, **flags))
            assert self.first.address and self.second.address
            addresses = tuple(shard.address for shard in (self.first, *others))
            self.router = starting.enter_context(Server("router", environment, shard=addresses))
            wait_until(lambda: self.router.log.count("is ready") == len(addresses))
            self.client = starting.enter_context(Client(self.router.address))
            self.push(starting.pop_all())

    def generate_all(self, requests):
        return generate_all(self.router.address, requests)
