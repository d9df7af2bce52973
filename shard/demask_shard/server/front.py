"""A shard from start to exit."""

import logging
from collections.abc import Callable

from demask.v1.shard_pb2_grpc import add_ShardServicer_to_server
from demask_common.lifetime import Lifetime, first_of
from demask_common.listener import Listener, ListenOptions
from demask_shard.server.engine_process import EngineProcess
from demask_shard.server.options import ShardConfig
from demask_shard.server.service import ShardService

log = logging.getLogger(__name__)


async def run_shard(listen: ListenOptions, config: ShardConfig, on_ready: Callable[[str], None]) -> None:
    """Listens at once, so that a busy port is found before the weights load and probes see a live process."""
    lifetime = Lifetime()
    listener = Listener(listen, "demask.v1.Shard")
    engine = EngineProcess(config)
    service = ShardService(engine)
    add_ShardServicer_to_server(service, listener.server)

    async def serve() -> None:
        service.loaded = await engine.start()
        await listener.set_ready(not service.draining)
        on_ready(listener.address)
        await engine.relay()

    async def drain_when_asked() -> None:
        await lifetime.stopping.wait()
        service.draining = True
        await listener.set_ready(False)
        await lifetime.drain(lambda: service.open_calls > 0, listen.drain_timeout)

    try:
        await listener.start()
        await first_of(serve(), drain_when_asked())
    finally:
        await listener.close()
        engine.kill()
