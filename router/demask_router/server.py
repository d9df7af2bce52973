"""A router from start to exit."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack

from demask.v1.admin_pb2_grpc import add_AdminServicer_to_server
from demask.v1.inference_pb2_grpc import add_InferenceServicer_to_server
from demask_common.lifetime import Lifetime, first_of
from demask_common.listener import Listener, ListenOptions
from demask_common.tracing import make_tracer
from demask_router.admin import AdminService
from demask_router.metrics import RouterMetrics
from demask_router.options import RouterOptions, ShardAccess
from demask_router.pool import ShardPool
from demask_router.router import Router
from demask_router.service import InferenceService

# A Membership keeps a pool's shards up to date, until it is cancelled.
Membership = Callable[[ShardPool], Awaitable[None]]


async def run_router(
    listen: ListenOptions,
    options: RouterOptions,
    access: ShardAccess,
    membership: Membership,
    on_ready: Callable[[str], None],
    on_reload: Callable[[], None] = lambda: None,
) -> None:
    tenant_files = [options.tenant_file] if options.tenant_file else []
    lifetime = Lifetime([*listen.files(), *access.files(), *tenant_files])
    metrics = RouterMetrics()
    tracer = make_tracer("router", listen)
    pool = ShardPool(
        access,
        options,
        on_readiness=lambda ready: listener.set_ready(ready and not router.draining),
        on_model=metrics.add_model,
    )
    listener: Listener = Listener(
        listen, "demask.v1.Inference", metrics, tenant_file=options.tenant_file
    )
    credentials = listener.credentials
    credentials.checks.append(access.check)
    credentials.after_reload.append(pool.renew_certificates)
    router: Router = Router(pool, options, metrics)
    router.open_accounts(credentials.tenants)
    add_InferenceServicer_to_server(InferenceService(router, credentials, tracer), listener.server)
    add_AdminServicer_to_server(AdminService(pool, options.shard_timeout), listener.server)
    closing = AsyncExitStack()
    closing.callback(tracer.close)
    closing.push_async_callback(pool.close)
    closing.push_async_callback(listener.close)

    async def announce() -> None:
        while not pool.ready_shards():
            await pool.changed(None)
        on_ready(listener.address)
        await asyncio.Future()

    async def reload() -> None:
        if await credentials.reload():
            router.open_accounts(credentials.tenants)
            on_reload()

    async def drain_when_asked() -> None:
        await lifetime.stopping.wait()
        router.draining = True
        await listener.set_ready(False)
        await lifetime.drain(lambda: router.in_flight > 0, listen.drain_timeout)
        await pool.close()  # first, so that callers are told why their requests end
        await closing.aclose()

    try:
        await listener.start()
        if options.http_port is not None:
            from demask_router.http.server import HttpFront  # aiohttp is slow to import

            front = HttpFront(router, listen, credentials, tracer)
            closing.push_async_callback(front.close)
            await front.start(options.http_port)
        reloading = lifetime.reload_when_asked(reload)
        await first_of(membership(pool), announce(), drain_when_asked(), reloading)
    finally:
        await closing.aclose()
