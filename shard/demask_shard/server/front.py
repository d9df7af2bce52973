"""A shard from start to exit."""

from collections.abc import Callable

from demask.v1.admin_pb2_grpc import add_AdminServicer_to_server, add_ShardAdminServicer_to_server
from demask.v1.shard_pb2 import ShardGenerateRequest
from demask.v1.shard_pb2_grpc import add_ShardServicer_to_server
from demask_common.lifetime import Lifetime, first_of
from demask_common.listener import Listener, ListenOptions
from demask_common.metrics import Metrics
from demask_shard.server.admin import AdminService
from demask_shard.server.engine_process import EngineProcess
from demask_shard.server.options import ShardConfig
from demask_shard.server.service import ShardService


async def run_shard(
    listen: ListenOptions, config: ShardConfig, on_ready: Callable[[str], None]
) -> None:
    """Listens at once.

    That way a busy port is found before the weights load, and probes see a live process.
    """
    lifetime = Lifetime()
    metrics = Metrics("shard")
    listener = Listener(listen, "demask.v1.Shard", metrics, _is_relayed)
    step_seconds = metrics.histogram("step_seconds", "Time per forward")
    engine = EngineProcess(config, on_step=step_seconds.observe)
    service = ShardService(engine, metrics)
    add_ShardServicer_to_server(service, listener.server)
    admin = AdminService(service, engine, config.logs)
    add_AdminServicer_to_server(admin, listener.server)
    add_ShardAdminServicer_to_server(admin, listener.server)

    async def serve() -> None:
        service.set_loaded(await engine.start())
        await listener.set_ready(not service.draining)
        on_ready(listener.address)
        await engine.run()

    async def drain_when_asked() -> None:
        await lifetime.stopping.wait()
        service.draining = True
        await listener.set_ready(False)
        await lifetime.drain(lambda: bool(service.work), listen.drain_timeout)
        # Unless routers are told why, they suspect the requests of having crashed the shard.
        engine.give_up_requests()

    try:
        await listener.start()
        reloading = lifetime.reload_when_asked(listener.credentials.reload)
        await first_of(serve(), engine.watch(), drain_when_asked(), reloading)
    finally:
        service.draining = True
        engine.kill()
        admin.stager.kill()
        await listener.close()


def _is_relayed(request: object) -> bool:
    """Routers of every release name the model that they expect."""
    return isinstance(request, ShardGenerateRequest) and bool(request.fingerprint)
