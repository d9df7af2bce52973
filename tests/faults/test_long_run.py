"""Ten thousand streams through a rolling upgrade, and then through faults in a seeded order."""

import asyncio
import itertools
import random
from contextlib import AsyncExitStack
from functools import partial

import grpc
import pytest

from demask import AsyncClient, DemaskError
from tests.compat.versions import RELEASES, export_release
from tests.faults.fleet import Fleet
from tests.support.checkpoints import random_prompt
from tests.support.engines import make_engine, request, run
from tests.support.faults import BLOCK, FAULTS, first_difference, is_near_tie
from tests.support.servers import wait_until

ROUNDS, STREAMS_PER_ROUND = 25, 400
DISTINCT_REQUESTS = 1000  # Each is sent ten times, which shortens the undisturbed run.
CALLERS = 96
MAX_TOKENS = 24


async def read_stream(clients, prompt, options):
    """Like a load balancer, it tries the next router if one refuses to begin a call."""
    for attempt, client in enumerate(clients):
        events = []
        try:
            async for event in client.stream(prompt, timeout=300, **options):
                events.append(event)
        except DemaskError as error:
            # gRPC cancels the calls that reach a server just as it stops.
            refused = error.code in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)
            if events or not refused or attempt == len(clients) - 1:
                raise
        else:
            return [token_id for event in events for token_id in event.token_ids], events[-1]


async def run_round(fleet, requests, strike):
    """Strikes once a quarter of the round's streams have ended, while the most are in flight."""
    places = asyncio.Semaphore(CALLERS)
    ended = itertools.count(1)

    async def call(number, prompt, options):
        async with places:
            result = await read_stream(clients[:: 1 if number % 2 else -1], prompt, options)
        if next(ended) == len(requests) // 4:
            strike()
        return result

    async with AsyncExitStack() as stack:
        clients = [
            await stack.enter_async_context(AsyncClient(address))
            for address in fleet.router_addresses
        ]
        return await asyncio.gather(*(call(n, *each) for n, each in enumerate(requests)))


def rounds_of(fleet, chance):
    """Yields each round's strike and repair, and whether the whole fleet is of today's code."""

    def drain_router(index):
        return fleet.routers[index].process.terminate, partial(fleet.replace_router, index)

    def replace_drained_shard(index):
        assert fleet.shards[index].process.wait(150) == 0
        fleet.replace_shard(index)

    for index in range(2):
        yield *drain_router(index), False
    for index in range(3):
        yield fleet.shards[index].process.terminate, partial(replace_drained_shard, index), False

    kinds = [*FAULTS, "drain a router", "stall callers"] * 3
    for kind in chance.sample(kinds, ROUNDS - 5):
        if kind == "drain a router":
            yield *drain_router(chance.randrange(2)), True
        elif kind == "stall callers":
            yield partial(fleet.stall_callers, chance.randrange(2)), lambda: None, True
        else:
            index = chance.randrange(3)
            strike = partial(FAULTS[kind], fleet.shards[index])
            yield strike, partial(fleet.replace_shard, index), True


@pytest.mark.timeout(1500)
def test_no_stream_is_lost_or_altered(tmp_path, capsys):
    chance, engine = random.Random(0), make_engine()
    distinct = [
        (
            random_prompt(chance.randint(1, 30), n),
            {"block_length": BLOCK, "temperature": float(n % 2), "seed": n},
        )
        for n in range(DISTINCT_REQUESTS)
    ]
    undisturbed = run(engine, [request(prompt, MAX_TOKENS, **own) for prompt, own in distinct])

    numbers, results = [], []
    with Fleet(export_release(RELEASES[-1], tmp_path)) as fleet:
        for strike, repair, is_upgraded in rounds_of(fleet, chance):
            requests = []
            for _ in range(STREAMS_PER_ROUND):
                numbers.append(len(numbers) % DISTINCT_REQUESTS)
                prompt, settings = distinct[numbers[-1]]
                options = settings | {"max_tokens": MAX_TOKENS, "ignore_eos": True}
                if is_upgraded:
                    options["priority"] = chance.choice([-1, 0, 0, 1])
                requests.append((prompt, options))
            results += asyncio.run(run_round(fleet, requests, strike))
            repair()

        # Not even the stalled callers, whose connections are still open, hold anything now.
        for router in fleet.routers:
            wait_until(lambda router=router: router.metrics()["demask_router_in_flight"] == 0)
        for shard in fleet.shards:
            shard.wait_idle()
        assert not any("Traceback" in server.log for server in (*fleet.routers, *fleet.shards))

    near_ties = 0
    for number, (token_ids, _) in zip(numbers, results, strict=True):
        expected = undisturbed[number]
        if token_ids != expected:
            prompt, settings = distinct[number]
            index = first_difference(token_ids, expected)
            assert is_near_tie(engine.model, prompt, expected, index, settings)
            near_ties += 1
    moved = sum(ending.failovers > 0 for _, ending in results)
    preempted = sum(ending.stats.preemptions > 0 for _, ending in results)
    assert len(results) == 10_000
    assert moved >= 100
    assert preempted >= 100
    with capsys.disabled():
        print(
            f"\n{len(results)} streams, {ROUNDS} faults: none lost, {moved} moved, "
            f"{preempted} preempted, {near_ties} differ at a near-tie"
        )
