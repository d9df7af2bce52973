"""A shard from start to exit."""

from collections.abc import Callable

from demask.v1.admin_pb2_grpc import add_AdminServicer_to_server, add_ShardAdminServicer_to_server
from demask.v1.shard_pb2 import ShardGenerateRequest
from demask.v1.shard_pb2_grpc import add_ShardServicer_to_server
from demask_common.lifetime import Lifetime, first_of
from demask_common.listener import Listener, ListenOptions
from demask_common.metrics import Metrics
from demask_common.tracing import make_tracer
from demask_shard.server.admin import AdminService
from demask_shard.server.engine_process import EngineProcess
from demask_shard.server.nodes.follower import run_follower
from demask_shard.server.nodes.heartbeats import Heartbeats
from demask_shard.server.nodes.meeting import meet
from demask_shard.server.options import ShardConfig
from demask_shard.server.service import ShardService


async def run_shard(
    listen: ListenOptions, config: ShardConfig, on_ready: Callable[[str], None]
) -> None:
    """Listens at once.

    That way a busy port is found before the weights load, and probes see a live process.
    """
    config.nodes.check(config.options)
    if config.nodes.node_rank:
        await run_follower(listen, config, on_ready)
        return

    lifetime = Lifetime(listen.files())
    tracer = make_tracer("shard", listen)
    heartbeats = Heartbeats(config.nodes.node_timeout, on_draining=lifetime.stopping.set)
    metrics = Metrics("shard")
    listener = Listener(listen, "demask.v1.Shard", metrics, _is_relayed)
    engine = EngineProcess(config, on_step=lambda seconds: service.record_step(seconds))
    service: ShardService = ShardService(engine, metrics, tracer)
    add_ShardServicer_to_server(service, listener.server)
    admin = AdminService(service, engine, config)
    add_AdminServicer_to_server(admin, listener.server)
    add_ShardAdminServicer_to_server(admin, listener.server)

    async def serve() -> None:
        meeting = await meet(config, heartbeats) if config.nodes.nnodes > 1 else None
        service.set_loaded(await engine.start(meeting))
        await listener.set_ready(not service.draining)
        on_ready(listener.address)
        await engine.run()

    async def drain_when_asked() -> None:
        await lifetime.stopping.wait()
        service.draining = heartbeats.is_draining = True
        await listener.set_ready(False)
        await lifetime.drain(lambda: bool(service.work), listen.drain_timeout)
        # Unless routers are told why, they suspect the requests of having crashed the shard.
        engine.give_up_requests()

    failure = ""
    try:
        await listener.start()
        reloading = lifetime.reload_when_asked(listener.credentials.reload)
        await first_of(serve(), engine.watch(), heartbeats.watch(), drain_when_asked(), reloading)
    except Exception as error:
        failure = str(error) or repr(error)
        raise
    finally:
        heartbeats.close(failure)
        service.draining = True
        engine.kill()
        admin.stager.kill()
        await listener.close()
        tracer.close()


def _is_relayed(request: object) -> bool:
    """Routers of every release name the model that they expect."""
    return isinstance(request, ShardGenerateRequest) and bool(request.fingerprint)
