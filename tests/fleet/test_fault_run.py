"""Two routers and three shards, killed, frozen and drained under load in a seeded order."""

import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
import torch

from demask import Client
from demask_shard.step.noise import gumbel, noise_keys
from tests.support.checkpoints import MASK, random_prompt, reference_flags
from tests.support.engines import logits_of, make_engine, request, run
from tests.support.servers import Server, free_port, wait_until

BLOCK, THRESHOLD, MAX_TOKENS = 8, 0.9, 56
NEAR_TIE = 2e-4  # how far float32 rounding can move this checkpoint's logits
FAULTS = {
    "kill": lambda shard: shard.process.kill(),
    "kill its rank": lambda shard: shard.descendants()[0].kill(),
    "freeze": lambda shard: shard.process.send_signal(signal.SIGSTOP),
    "freeze its rank": lambda shard: shard.descendants()[0].suspend(),
    "drain": lambda shard: shard.process.terminate(),
}


def closest_call(model, prompt, tokens, index, temperature, seed):
    """The smallest margin of any decision in the block of `tokens[index]`.

    The block is decoded again without cache or batch.
    """
    start = (len(prompt) + index) // BLOCK * BLOCK
    canvas = (prompt + tokens)[: max(start, len(prompt))]
    canvas += [MASK] * (start + BLOCK - len(canvas))
    margins, step = [], 0
    while masked := [
        position for position in range(start, start + BLOCK) if canvas[position] == MASK
    ]:
        logits = logits_of(model, canvas, BLOCK)[masked]
        scores = logits + temperature * torch.from_numpy(
            gumbel(noise_keys(seed, masked, step), np.arange(512))
        )
        best, candidates = scores[:, :MASK].topk(2)
        confidences = logits.softmax(1)[range(len(masked)), candidates[:, 0]]
        bar = min(THRESHOLD, confidences.max() - 1e-5)
        rivals = confidences if bar == THRESHOLD else confidences.sort().values[:-1]
        margins += (best[:, 0] - best[:, 1]).tolist() + (rivals / bar).log().abs().tolist()
        for position, token, confidence in zip(
            masked, candidates[:, 0].tolist(), confidences, strict=True
        ):
            canvas[position] = token if confidence >= bar else MASK
        step += 1
    return min(margins)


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


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("streams", "rounds"), [(100, 5), pytest.param(1000, 20, marks=pytest.mark.slow)]
)
def test_no_stream_is_lost_and_each_equals_its_undisturbed_run(streams, rounds, capsys):
    chance, engine = random.Random(streams), make_engine()
    settings = [
        {"block_length": BLOCK, "temperature": float(n % 2), "seed": n} for n in range(streams)
    ]
    requests = [(random_prompt(chance.randint(1, 30), n), settings[n]) for n in range(streams)]
    undisturbed = run(engine, [request(prompt, MAX_TOKENS, **own) for prompt, own in requests])
    results = run_under_faults(requests, rounds, chance)

    def is_near_tie(number, index):
        prompt, own = requests[number]
        return (
            closest_call(
                engine.model, prompt, undisturbed[number], index, own["temperature"], own["seed"]
            )
            < NEAR_TIE
        )

    near_ties = 0
    for number, ((token_ids, _), expected) in enumerate(zip(results, undisturbed, strict=True)):
        assert len(token_ids) == MAX_TOKENS
        if token_ids != expected:
            assert is_near_tie(
                number, next(n for n in range(MAX_TOKENS) if token_ids[n] != expected[n])
            )
            near_ties += 1
    moved = sum(failovers > 0 for _, failovers in results)
    assert moved >= streams // 10
    assert sum(is_near_tie(number, 20) for number in range(40)) <= 8  # that excuse is a rare one
    with capsys.disabled():
        print(
            f"\n{streams} streams, {rounds} faults: {moved} moved, none lost, "
            f"{near_ties} differ at a near-tie"
        )
