"""Shards and routers that die, hang and drain."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pytest

from demask import Client, DemaskError
from tests.support.checkpoints import random_prompt, reference_flags
from tests.support.servers import (
    Server,
    Stack,
    all_gone,
    free_port,
    frozen,
    is_serving,
    run_demask,
    user,
    wait_until,
)
from tests.support.ways import OWN_WAYS

# Each test starts a fleet of its own. test_fault_run.py is the quick check of failover.
pytestmark = pytest.mark.slow

PROMPT = random_prompt(11)
LONG = {
    "max_tokens": 240,
    "ignore_eos": True,
    "rule": "fixed",
    "steps": 8,
    "block_length": 8,
    "logprobs": True,
}
SAMPLED = LONG | {"temperature": 1.0, "seed": 4}


def disturbed(client, disturb, prompt=PROMPT, **options):
    """Calls `disturb` after the first block. Returns the tokens, the last event and all events."""
    events = client.stream(prompt, **options)
    first = next(events)
    disturb()
    events = [first, *events]
    return [token_id for event in events for token_id in event.token_ids], events[-1], events


def test_a_stream_moves_from_a_killed_shard_with_no_gap_and_no_repeat():
    with Stack(2, {"metrics_port": 0}, **reference_flags("llada2")) as stack:
        expected = stack.client.generate(PROMPT, **SAMPLED)
        token_ids, ending, events = disturbed(
            stack.client, lambda: stack.busy_shard().process.kill(), **SAMPLED
        )
        assert (token_ids, ending.failovers) == (expected.token_ids, 1)
        assert (ending.usage, ending.stats.steps) == (expected.usage, expected.stats.steps)
        assert [step for event in events for step in event.fixed_at] == expected.fixed_at
        assert stack.router.metrics()["demask_router_failovers_total"] == 1


@pytest.mark.parametrize("way", OWN_WAYS)
def test_a_stream_of_each_familys_own_loop_or_rule_moves_unchanged(way):
    family, settings = OWN_WAYS[way]
    options = {"max_tokens": 224, "ignore_eos": True, "temperature": 1.0, "seed": 4, **settings}
    with Stack(2, **reference_flags(family)) as stack:
        expected = stack.client.generate(PROMPT, **options)
        token_ids, ending, _ = disturbed(
            stack.client, lambda: stack.busy_shard().process.kill(), **options
        )
    assert (token_ids, ending.failovers) == (expected.token_ids, 1)


def test_text_and_a_stop_string_carry_over_a_move():
    chat = user("What is 17 + 8 - 5 + 19 - 12 + 20 + 6 - 14?")
    options = {"rule": "fixed", "steps": 32, "stop": "Step 7: 53"}
    with Stack(2) as stack:
        expected = stack.client.generate(chat, **options)
        _, ending, events = disturbed(
            stack.client, lambda: stack.busy_shard().process.kill(), chat, **options
        )
    assert ("".join(event.text for event in events), ending.failovers) == (expected.text, 1)


def test_a_shard_that_hangs_with_its_connection_open_is_left_and_later_taken_back():
    with Stack(2, {"shard_timeout": 1}, **reference_flags("llada2")) as stack:
        expected = stack.client.generate(PROMPT, **LONG).token_ids
        events = stack.client.stream(PROMPT, **LONG)
        first, victim = next(events), stack.busy_shard()
        with frozen(psutil.Process(victim.process.pid)):
            rest = list(events)
        assert [token_id for event in (first, *rest) for token_id in event.token_ids] == expected
        assert rest[-1].shard != victim.address
        assert "silent for 1 s" in stack.router.log
        assert stack.client.generate(PROMPT, shard=victim.address, **LONG).token_ids == expected


@pytest.mark.parametrize("cache", ["none", "dual"])
def test_full_attention_resumes(cache):
    options = LONG | {"max_tokens": 120, "cache": cache}
    with Stack(2, **reference_flags("llada")) as stack:
        expected = stack.client.generate(PROMPT, **options).token_ids
        token_ids, ending, _ = disturbed(
            stack.client, lambda: stack.busy_shard().process.kill(), **options
        )
    assert (token_ids, ending.failovers) == (expected, 1)


def test_a_shard_that_dies_after_the_stop_id_costs_nothing():
    with Stack(**reference_flags("llada2")) as stack:
        answer = stack.client.generate(PROMPT, **SAMPLED).token_ids
        options = SAMPLED | {
            "max_tokens": 20_000,
            "early_stop": False,
            "stop_token_ids": [answer[2]],
        }
        token_ids, ending, _ = disturbed(stack.client, stack.shard.process.kill, **options)
    assert (token_ids, ending.finish_reason) == (answer[: answer.index(answer[2])], "stop")


@pytest.mark.parametrize("fault", ["kill", "suspend"])
def test_when_one_rank_fails_streams_move_and_the_whole_group_exits(fault):
    with (
        Server("shard", **reference_flags("llada2", tp=2, step_timeout=3)) as split,
        Server("shard", **reference_flags("llada2")) as spare,
    ):
        addresses = (split.address, spare.address)
        with frozen(psutil.Process(spare.process.pid)):  # so that the stream starts on the other
            router = Server("router", shard=addresses)
            client = Client(router.address)
            ranks, events = split.descendants(), client.stream(PROMPT, **SAMPLED)
            first = next(events)
            getattr(ranks[1], fault)()
        with router, client:
            rest = list(events)
            assert [i for e in (first, *rest) for i in e.token_ids] == client.generate(
                PROMPT, **SAMPLED
            ).token_ids
        assert (rest[-1].failovers, split.process.wait(30)) == (1, 1)
        assert all_gone(ranks)
        assert ("a step has hung" if fault == "suspend" else "ended with status") in split.log


def test_no_rank_outlives_its_killed_parent_even_when_frozen():
    with Server("shard", **reference_flags("llada2", tp=2)) as shard:
        ranks = shard.address and shard.descendants()
        ranks[1].suspend()
        shard.process.kill()
        wait_until(lambda: all_gone(ranks))


@pytest.mark.parametrize(
    ("max_failovers", "message"), [(1, "--max-failovers is spent"), (9, "kept from the last")]
)
def test_a_request_that_kills_shards_cannot_take_them_all(max_failovers, message):
    flags = {"max_failovers": max_failovers, "shard_wait": 1}
    # This request runs long without a commit.
    deadly = {"max_tokens": 1000, "block_length": 1024, "rule": "fixed", "steps": 1024}
    with Stack(3, flags, **reference_flags("llada2")) as stack, ThreadPoolExecutor() as threads:
        call = threads.submit(stack.client.generate, PROMPT, **deadly)
        for _ in range(2):
            victim = stack.busy_shard()
            victim.process.kill()
            victim.process.wait()
        with pytest.raises(DemaskError, match=f"UNAVAILABLE.*{message}"):
            call.result()
        assert stack.client.generate(PROMPT, max_tokens=4).failovers == 0


def test_clean_drains_are_no_crashes_however_many_a_request_meets():
    slow = {"max_tokens": 4, "block_length": 512, "rule": "fixed", "steps": 512, "ignore_eos": True}
    flags = reference_flags("llada2", drain_timeout=0)
    with Stack(3, {"max_failovers": 0}, **flags) as stack, ThreadPoolExecutor() as threads:
        call = threads.submit(stack.client.generate, PROMPT, **slow)
        for _ in range(2):
            victim = stack.busy_shard()
            victim.process.terminate()
            assert victim.process.wait(30) == 0
        assert (len(call.result().token_ids), call.result().failovers) == (4, 2)
        assert "a shard failed" not in stack.router.log


def test_a_moving_stream_passes_over_a_shard_that_cannot_hold_it():
    ports = [free_port() for _ in range(2)]
    addresses = tuple(f"127.0.0.1:{port}" for port in ports)
    with ExitStack() as stack:

        def start_shard(**flags):
            return stack.enter_context(Server("shard", **reference_flags("llada2", **flags)))

        first = start_shard(port=ports[0])
        router = stack.enter_context(Server("router", shard=addresses, shard_wait=200))
        client = stack.enter_context(Client(router.address))
        expected = client.generate(PROMPT, **LONG).token_ids

        def replace_the_shard():
            first.process.kill()
            start_shard(port=ports[1], context_length=64)
            wait_until(lambda: [shard.ready for shard in client.shards()] == [False, True])
            start_shard(port=ports[0])

        token_ids, ending, _ = disturbed(client, replace_the_shard, **LONG)
    assert (token_ids, ending.shard) == (expected, addresses[0])


def test_with_every_shard_gone_the_router_is_alive_and_a_stream_waits_for_one_to_return():
    flags = reference_flags("llada2", port=free_port())
    with Stack(**flags) as stack:
        expected = stack.client.generate(PROMPT, **LONG).token_ids

        def outage():
            stack.shard.process.kill()
            wait_until(lambda: is_serving(stack.address) is False)
            assert is_serving(stack.address, "liveness")
            with pytest.raises(DemaskError, match="UNAVAILABLE: no shard"):
                stack.client.generate(PROMPT, timeout=1)
            assert stack.enter_context(Server("shard", **flags)).address

        assert disturbed(stack.client, outage, **LONG)[0] == expected
        assert is_serving(stack.address)


@pytest.mark.long
def test_reconnecting_does_not_back_off_over_a_minutes_outage():
    flags = reference_flags("llada2", port=free_port())
    with Stack(router_flags={"shard_wait": 5}, **flags) as stack:
        stack.shard.stop()
        time.sleep(60)
        assert (is_serving(stack.address), is_serving(stack.address, "liveness")) == (False, True)
        assert stack.enter_context(Server("shard", **flags)).address
        assert len(stack.client.generate(PROMPT, max_tokens=4, ignore_eos=True).token_ids) == 4


@pytest.mark.parametrize("role", ["shard", "router"])
def test_sigterm_lets_eight_streams_finish(role):
    requests = [(random_prompt(n + 1), LONG | {"max_tokens": 160}) for n in range(8)]
    with Stack(router_flags={"shard_wait": 0}, **reference_flags("llada2")) as stack:
        server, expected = (
            getattr(stack, role),
            [reply.token_ids for reply in stack.generate_all(requests)],
        )
        streams = [stack.client.stream(prompt, **options) for prompt, options in requests]
        with ThreadPoolExecutor(8) as threads:
            firsts = list(threads.map(next, streams))
        with stack.shard.engine_frozen():
            server.process.send_signal(signal.SIGTERM)
            wait_until(lambda: is_serving(server.address) is False)
            assert is_serving(server.address, "liveness")
            with pytest.raises(DemaskError, match="UNAVAILABLE"):
                stack.client.generate(PROMPT)
        answers = [
            [i for e in (first, *rest) for i in e.token_ids]
            for first, rest in zip(firsts, streams, strict=True)
        ]
        assert (answers, server.process.wait(30)) == (expected, 0)


def test_serve_restarts_dead_and_hung_shards_where_pinned_streams_find_them():
    with (
        Server("serve", dp=2, step_timeout=5, **reference_flags("llada2")) as server,
        Client(server.address) as client,
    ):
        wait_until(lambda: [shard.ready for shard in client.shards()] == [True, True])
        expected, doomed = client.generate(PROMPT, **LONG), server.descendants()
        dead, hung = psutil.Process(server.process.pid).children()
        token_ids, ending, _ = disturbed(
            client, lambda: (dead.kill(), hung.suspend()), shard=expected.shard, **LONG
        )
        assert (token_ids, ending.shard, ending.failovers) == (
            expected.token_ids,
            expected.shard,
            1,
        )
        wait_until(lambda: all_gone(doomed) and all(shard.ready for shard in client.shards()))
        assert server.log.count("exited with status -9; restarting") == 2
        successors = server.descendants()
    assert all_gone(successors)


def test_streams_that_outlast_a_routers_drain_are_told_why_they_end():
    with Stack(router_flags={"drain_timeout": 0}, **reference_flags("llada2")) as stack:
        with pytest.raises(DemaskError, match=r"UNAVAILABLE.*--drain-timeout"):
            disturbed(stack.client, stack.router.process.terminate, **LONG | {"max_tokens": 20_000})
        assert stack.router.process.wait(30) == 0


def test_asking_for_a_profile_does_not_excuse_a_hung_step(tmp_path):
    with Stack(**reference_flags("llada2", step_timeout=3, profile_dir=tmp_path)) as stack:
        events = stack.client.stream(PROMPT, **LONG | {"max_tokens": 20_000})
        next(events)
        with stack.shard.engine_frozen():
            assert run_demask("profile", address=stack.shard.address).returncode == 1
        assert stack.shard.process.wait(30) == 1


def test_a_score_moves_from_a_killed_shard():
    with Stack(2, **reference_flags("llada2")) as stack, ThreadPoolExecutor() as threads:
        expected = stack.client.score(PROMPT, random_prompt(20))
        with ExitStack() as freezing:
            for shard in stack.shards:
                freezing.enter_context(shard.engine_frozen())
            scoring = threads.submit(stack.client.score, PROMPT, random_prompt(20))
            wait_until(lambda: any(shard.load().work for shard in stack.shards))
            next(shard for shard in stack.shards if shard.load().work).process.kill()
        assert scoring.result().token_logprobs == pytest.approx(expected.token_logprobs, abs=1e-4)
