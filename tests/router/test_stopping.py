"""A router stops by cancelling the tasks that watch its shards, so none may miss that."""

import asyncio
from types import SimpleNamespace

import pytest

from demask.v1.shard_pb2 import WatchLoadResponse
from demask_router.shard import Shard


@pytest.mark.parametrize("turns", range(4))
def test_a_cancellation_that_comes_with_a_load_report_ends_the_watch(turns):
    """Real processes meet this moment in about one stop of a hundred, so here it is staged."""

    async def cancel_after_a_report():
        loads = asyncio.Queue()
        call = SimpleNamespace(read=loads.get, cancel=lambda: None)
        shard = Shard("127.0.0.1:0", server_name=None, tls=None, api_key=None, timeout=60)
        shard._stub = SimpleNamespace(WatchLoad=lambda *_, **__: call)

        async def watch():
            async for ready in shard.reports():
                assert ready

        watcher = asyncio.create_task(watch())
        await let_the_loop_turn(10)
        loads.put_nowait(WatchLoadResponse(ready=True))
        await let_the_loop_turn(turns)
        watcher.cancel()
        await let_the_loop_turn(10)
        was_cancelled = watcher.cancelled()
        await shard.close()
        return was_cancelled

    assert asyncio.run(cancel_after_a_report())


async def let_the_loop_turn(times):
    for _ in range(times):
        await asyncio.sleep(0)
