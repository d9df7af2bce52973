"""Which shards a router uses, and how it shares the work among them."""

import asyncio
import contextlib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import grpc
import psutil
import pytest

from demask import AsyncClient, Client, DemaskError
from demask.v1 import inference_pb2 as pb
from demask.v1.inference_pb2_grpc import InferenceStub
from tests.support.checkpoints import random_prompt, reference_flags
from tests.support.dns import FakeDns
from tests.support.servers import Server, Stack, free_port, is_serving, wait_until

ENDLESS = {"max_tokens": 30_000, "ignore_eos": True, "rule": "fixed", "steps": 32}
SHORT = {"max_tokens": 4, "ignore_eos": True}


@pytest.fixture(scope="module")
def fleet():
    with Stack(
        4,
        {"metrics_port": 0},
        **reference_flags("llada2", max_running=12, max_waiting=0, metrics_port=0),
    ) as stack:
        yield stack
        wait_unloaded(stack.client)


def wait_unloaded(client):
    wait_until(lambda: all(shard.requests == shard.work == 0 for shard in client.shards()))


@contextlib.contextmanager
def running(client, count=1, **options):
    streams = [client.stream([1], **ENDLESS | options) for _ in range(count)]
    try:
        for events in streams:
            next(events)
        yield
    finally:
        for events in streams:
            events.close()


@contextlib.contextmanager
def another_router(fleet, **flags):
    with (
        Server("router", shard=tuple(s.address for s in fleet.shards), **flags) as router,
        Client(router.address) as client,
    ):
        wait_until(lambda: all(shard.ready for shard in client.shards()))
        yield client


def test_a_burst_with_one_system_prompt_is_spread_and_load_returns_to_zero_also_after_errors(fleet):
    options = {"max_tokens": 64, "ignore_eos": True, "rule": "fixed", "steps": 32}
    replies = fleet.generate_all([([*random_prompt(64), n], options) for n in range(40)])
    assert max(Counter(reply.shard for reply in replies).values()) <= 15
    errors = fleet.generate_all([([1], ENDLESS | {"timeout": 0.3}), ([9999], {})] * 8)
    assert {error.code.name for error in errors} == {"DEADLINE_EXCEEDED", "INVALID_ARGUMENT"}
    wait_unloaded(fleet.client)


def test_a_router_avoids_the_shards_that_another_router_has_loaded(fleet):
    with another_router(fleet) as other, running(fleet.client, 3):
        [idle] = [shard.address for shard in fleet.client.shards() if not shard.requests]
        wait_until(lambda: sum(shard.work > 10_000 for shard in other.shards()) == 3)
        assert {other.generate([1], **SHORT).shard for _ in range(8)} == {idle}


def test_one_token_of_a_long_slow_block_outweighs_a_long_usual_answer():
    slow = {"block_length": 1024, "rule": "fixed", "steps": 1024, "max_tokens": 1, "drafts": True}
    usual = {"steps": 8, "max_tokens": 20_000}
    with Stack(2, **reference_flags("llada2")) as stack, another_router(stack) as other:
        heavy, light = stack.shards
        with running(stack.client, shard=heavy.address, **slow), heavy.engine_frozen():
            # The router counts its own request, and the other router learns of it from the shard.
            expected = 1023 * 1024 // 8
            assert stack.client.shards()[0].work == heavy.load().work == expected
            wait_until(lambda: other.shards()[0].work == expected)
            with running(stack.client, shard=light.address, **usual):
                for client in (stack.client, other):
                    shards = {client.generate([1], timeout=30, **SHORT).shard for _ in range(4)}
                    assert shards == {light.address}
        wait_unloaded(stack.client)


def test_round_robin_takes_turns_whatever_the_load(fleet):
    with another_router(fleet, balance="round-robin") as client, running(fleet.client):
        order = [client.generate([1], **SHORT).shard for _ in range(8)]
    assert order == [shard.address for shard in fleet.shards] * 2


def test_a_request_may_pin_a_shard_of_the_pool_and_no_other(fleet):
    for shard in fleet.shards:
        assert fleet.client.generate([1], shard=shard.address, **SHORT).shard == shard.address
    with pytest.raises(DemaskError, match="INVALID_ARGUMENT: shard must be one of"):
        fleet.client.generate([1], shard=fleet.address)


def test_a_full_shards_refusal_is_tried_elsewhere(fleet):
    full = fleet.shard.address
    with (
        another_router(fleet, balance="round-robin") as client,
        running(fleet.client, 12, shard=full, steps=2),
    ):
        assert full not in {client.generate([1], **SHORT).shard for _ in range(8)}
        with pytest.raises(DemaskError, match="RESOURCE_EXHAUSTED"):
            client.generate([1], shard=full)


def test_a_router_refuses_past_its_own_limit(fleet):
    with another_router(fleet, max_requests=2) as client, running(client, 2):
        with pytest.raises(DemaskError, match=r"RESOURCE_EXHAUSTED.*--max-requests"):
            client.generate([1])
        assert client.model_info().name == "llada2"


@pytest.mark.slow
def test_thousands_of_cancelled_streams_are_each_cleaned_up_once_and_memory_levels_off(fleet):
    async def cancel_streams(count):
        async def cancel_one():
            async with (
                slots,
                contextlib.aclosing(
                    client.stream([1], drafts=True, **ENDLESS | {"max_tokens": 999})
                ) as events,
            ):
                await anext(events)

        slots = asyncio.Semaphore(16)
        async with AsyncClient(fleet.address) as client:
            await asyncio.gather(*(cancel_one() for _ in range(count)))

    def memory():
        processes = [psutil.Process(server.process.pid) for server in (fleet.router, fleet.shard)]
        return [process.memory_info().rss for process in (*processes, *fleet.shard.descendants())]

    def cancelled():
        wait_unloaded(fleet.client)
        role_counts = [("router", [fleet.router]), ("shard", fleet.shards)]
        return [
            sum(s.metrics().get(f"demask_{role}_requests_total cancelled", 0) for s in each)
            for role, each in role_counts
        ]

    before = cancelled()
    asyncio.run(cancel_streams(1000))
    warm = memory()
    asyncio.run(cancel_streams(2000))
    assert cancelled() == [count + 3000 for count in before]
    assert all(after - first < 8 << 20 for first, after in zip(warm, memory(), strict=True))
    for shard in fleet.shards:
        shard.wait_idle()


@pytest.mark.slow
def test_a_caller_that_stops_reading_stalls_no_one(fleet):
    decoding = pb.Decoding(rule="fixed", steps=256, block_length=256)
    request = pb.GenerateRequest(
        token_ids=pb.TokenIds(ids=[1]),
        max_tokens=511,
        ignore_eos=True,
        drafts=True,
        decoding=decoding,
        shard=fleet.shard.address,
    )
    small_window = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
    with grpc.insecure_channel(fleet.address, small_window) as channel:
        unread = InferenceStub(channel).GenerateStream(request)
        next(unread)
        assert len(fleet.client.generate([1], shard=fleet.shard.address, **SHORT).token_ids) == 4
        fleet.shard.wait_idle()  # it finishes the answer, and frees the pages, without the caller
        assert sum(len(event.commit.token_ids) for event in unread) == 511


@pytest.mark.slow
def test_probes_pass_while_every_shard_is_full(fleet):
    with running(fleet.client, 48, steps=2, max_tokens=20_000):
        assert all(
            is_serving(server.address, name)
            for server in (fleet.router, *fleet.shards)
            for name in ("", "liveness")
        )


def test_shards_come_and_go_with_their_dns_records(tmp_path):
    dns, port = FakeDns(tmp_path), free_port()
    with (
        Server("shard", **reference_flags("llada2", host="127.0.0.2", port=port)) as old,
        Server("shard", **reference_flags("llada2", host="127.0.0.3", port=port)) as new,
        Server("router", dns.environment, shard_dns=f"shards.test:{port}") as router,
    ):
        wait_until(lambda: "cannot look up shards.test" in router.log)
        dns.set("shards.test", "127.0.0.2")
        with Client(router.address) as client:
            events = client.stream([1], **ENDLESS | {"max_tokens": 64})
            next(events)
            with old.engine_frozen():
                dns.set("shards.test", "127.0.0.3")
                wait_until(
                    lambda: (
                        [(shard.address, shard.ready) for shard in client.shards()]
                        == [(new.address, True)]
                    )
                )
                assert client.generate([1], **SHORT).shard == new.address
            ending = list(events)[-1]
    assert (ending.shard, ending.failovers) == (old.address, 0)  # leaving DNS does not cut a stream


def test_a_request_that_waits_through_a_change_of_model_gets_the_new_one():
    ports = free_port(), free_port()
    addresses = tuple(f"127.0.0.1:{port}" for port in ports)
    with (
        Server("shard", **reference_flags("llada2", port=ports[0])) as old,
        Server("router", shard=addresses, shard_wait=200) as router,
        Client(router.address) as client,
        ThreadPoolExecutor() as threads,
    ):
        old.stop()  # for good, though it stays on the list
        waiting = threads.submit(client.generate, [1], **SHORT)
        with Server("shard", **reference_flags("sdar", port=ports[1])):
            assert waiting.result().shard == addresses[1]
            assert client.model_info().family == "sdar"


def test_the_context_length_is_the_shortest_of_the_ready_shards(fleet):
    with (
        Server("shard", **reference_flags("llada2_merged", context_length=64)) as small,
        Server("router", shard=(fleet.shard.address, small.address)) as router,
        Client(router.address) as client,
    ):
        wait_until(lambda: all(shard.ready for shard in client.shards()))
        assert client.model_info().context_length == 64
        small.stop()
        wait_until(lambda: client.model_info().context_length == 32768)


def test_any_router_sends_a_growing_text_to_the_shard_that_holds_its_prefix(fleet):
    # With one step, an answer is so little work that a late load report cannot outweigh the prefix.
    light = SHORT | {"rule": "fixed", "steps": 1}
    wait_unloaded(fleet.client)
    with another_router(fleet) as other:
        firsts = [fleet.client.generate(random_prompt(100, n), **light) for n in range(12)]
        seconds = [
            other.generate(random_prompt(100, n) + random_prompt(50), **light) for n in range(12)
        ]
    assert [reply.shard for reply in seconds] == [reply.shard for reply in firsts]
    assert len({reply.shard for reply in firsts}) > 1
    assert {reply.usage.cached_tokens for reply in seconds} == {96}
    assert (
        sum(shard.metrics().get("demask_shard_tokens_total cached", 0) for shard in fleet.shards)
        >= 12 * 96
    )
