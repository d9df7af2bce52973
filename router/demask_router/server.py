"""A router from start to exit."""

import asyncio
from collections.abc import Awaitable, Callable

from demask.v1.inference_pb2_grpc import add_InferenceServicer_to_server
from demask_common.lifetime import Lifetime, first_of
from demask_common.listener import Listener, ListenOptions
from demask_router.options import RouterOptions
from demask_router.router import Router
from demask_router.service import InferenceService
from demask_router.shards import ShardPool

Membership = Callable[[ShardPool], Awaitable[None]]  # keeps a pool's shards up to date, until it is cancelled


async def run_router(
    listen: ListenOptions, options: RouterOptions, membership: Membership, on_ready: Callable[[str], None]
) -> None:
    lifetime = Lifetime()
    listener = Listener(listen, "demask.v1.Inference")
    pool = ShardPool(lambda ready: listener.set_ready(ready and not lifetime.stopping.is_set()))
    router = Router(pool, options)
    add_InferenceServicer_to_server(InferenceService(router), listener.server)

    async def announce() -> None:
        await pool.wait_ready(None)
        on_ready(listener.address)
        await asyncio.Future()

    async def drain_when_asked() -> None:
        await lifetime.stopping.wait()
        await listener.set_ready(False)
        await lifetime.drain(lambda: router.in_flight > 0, listen.drain_timeout)

    try:
        await listener.start()
        await first_of(membership(pool), announce(), drain_when_asked())
    finally:
        await listener.close()
        await pool.close()
