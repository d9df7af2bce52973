"""Two routers and three shards, killed, frozen and drained under load in a seeded order."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from demask import Client
from tests.support.checkpoints import random_prompt, reference_flags
from tests.support.engines import make_engine, request, run
from tests.support.faults import BLOCK, FAULTS, first_difference, is_near_tie
from tests.support.servers import Server, free_port, wait_until

MAX_TOKENS = 56


def read_stream(client, prompt, settings, started):
    events = []
    for event in client.stream(
        prompt, max_tokens=MAX_TOKENS, ignore_eos=True, timeout=200, **settings
    ):
        events.append(event)
        started.set()
    return [token_id for event in events for token_id in event.token_ids], events[-1].failovers


def run_under_faults(requests, rounds, chance):
    """Each round starts its streams, strikes one shard in mid-answer, and restarts it.

    The round does not wait for the restarted shard.
    """
    timeouts = {"step_timeout": 4, "drain_timeout": 0.2, "log_requests": False}
    flags = [reference_flags("llada2", port=free_port(), **timeouts) for _ in range(3)]
    addresses = tuple(f"127.0.0.1:{each['port']}" for each in flags)
    per_round, results = len(requests) // rounds, []
    faults = [
        fault
        for _ in range(rounds // len(FAULTS))
        for fault in chance.sample(list(FAULTS.values()), len(FAULTS))
    ]
    with ExitStack() as stack, ThreadPoolExecutor(per_round) as threads:
        shards = [stack.enter_context(Server("shard", **each)) for each in flags]
        routers = [
            stack.enter_context(
                Server("router", shard=addresses, shard_timeout=2, log_requests=False)
            )
            for _ in "ab"
        ]
        clients = [stack.enter_context(Client(router.address)) for router in routers]
        for number, fault in enumerate(faults):
            victim = chance.randrange(3)
            wait_until(
                lambda: all(
                    sum(shard.ready for shard in client.shards()) >= 2 for client in clients
                )
            )
            wait_until(
                lambda v=victim: (
                    shards[v].address and all(client.shards()[v].ready for client in clients)
                )
            )
            started, batch = (
                threading.Event(),
                requests[number * per_round : (number + 1) * per_round],
            )
            calls = [
                threads.submit(read_stream, chance.choice(clients), *each, started)
                for each in batch
            ]
            assert started.wait(60)
            fault(shards[victim])
            results += [call.result() for call in calls]
            shards[victim].process.kill()
            shards[victim].process.wait()
            wait_until(lambda v=victim: not any(client.shards()[v].ready for client in clients))
            shards[victim] = stack.enter_context(Server("shard", **flags[victim]))
    return results


@pytest.mark.slow
def test_no_stream_is_lost_and_each_equals_its_undisturbed_run():
    """`make test-faults` has the long run."""
    streams = 100
    chance, engine = random.Random(streams), make_engine()
    settings = [
        {"block_length": BLOCK, "temperature": float(n % 2), "seed": n} for n in range(streams)
    ]
    requests = [(random_prompt(chance.randint(1, 30), n), settings[n]) for n in range(streams)]
    undisturbed = run(engine, [request(prompt, MAX_TOKENS, **own) for prompt, own in requests])
    results = run_under_faults(requests, rounds=5, chance=chance)

    def is_excused(number, index):
        prompt, own = requests[number]
        return is_near_tie(engine.model, prompt, undisturbed[number], index, own)

    for number, ((token_ids, _), expected) in enumerate(zip(results, undisturbed, strict=True)):
        assert token_ids == expected or is_excused(number, first_difference(token_ids, expected))
    assert sum(failovers > 0 for _, failovers in results) >= streams // 10
    assert sum(is_excused(number, 20) for number in range(40)) <= 8  # that excuse is a rare one
