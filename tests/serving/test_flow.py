"""Cancellation, deadlines, the bounded queue, keepalive and the choice of shard."""

import time

import grpc
import pytest

from demask import Client, DemaskError
from demask.v1 import inference_pb2 as pb
from demask.v1 import shard_pb2
from demask.v1.inference_pb2_grpc import InferenceStub
from demask.v1.shard_pb2_grpc import ShardStub
from tests.support.checkpoints import reference_flags
from tests.support.servers import Server, Stack, wait_until

ENDLESS = {"max_tokens": 30_000, "ignore_eos": True, "rule": "fixed", "steps": 32}
SHORT = pb.GenerateRequest(token_ids=pb.TokenIds(ids=[1, 2, 3]), max_tokens=16, ignore_eos=True)


@pytest.fixture(scope="module")
def small():
    with Stack(**reference_flags("llada2", max_running=4, max_waiting=8)) as stack:
        yield stack


def start_endless(client):
    events = client.stream([1], **ENDLESS)
    next(events)
    return events


def test_a_caller_that_cancels_frees_the_shard(small):
    events = start_endless(small.client)
    assert small.shard.load().running == 1
    events.close()
    small.shard.wait_idle()


def test_a_deadline_that_passes_in_the_queue_frees_the_place(small):
    running = [start_endless(small.client) for _ in range(4)]
    with pytest.raises(DemaskError) as raised:
        small.client.generate([1], timeout=0.5, **ENDLESS)
    assert raised.value.code == grpc.StatusCode.DEADLINE_EXCEEDED
    wait_until(lambda: small.shard.load().waiting == 0)
    assert small.shard.load().running == 4
    for events in running:
        events.close()
    small.shard.wait_idle()


def test_a_killed_router_frees_the_shard(small):
    with Server("router", shard=small.shard.address) as router, Client(router.address) as client:
        events = start_endless(client)
        router.process.kill()
        with pytest.raises(DemaskError, match="UNAVAILABLE"):
            list(events)
    small.shard.wait_idle()


def test_beyond_the_queue_requests_are_refused_without_waiting_for_a_step(small):
    with grpc.insecure_channel(small.address) as channel:
        with small.shard.engine_frozen():
            calls = [InferenceStub(channel).Generate.future(SHORT) for _ in range(50)]
            wait_until(lambda: sum(call.done() for call in calls) == 38)
            assert {call.code() for call in calls if call.done()} == {
                grpc.StatusCode.RESOURCE_EXHAUSTED
            }
        assert [
            len(call.result().token_ids) for call in calls if call.code() == grpc.StatusCode.OK
        ] == [16] * 12


def test_a_request_that_the_cache_could_never_hold_is_invalid():
    with Stack(**reference_flags("llada2", kv_tokens=128)) as stack:
        with pytest.raises(DemaskError, match=r"INVALID_ARGUMENT.*context length is 128"):
            stack.client.generate([1] * 100, max_tokens=29)
        assert len(stack.client.generate([1] * 100, max_tokens=28, ignore_eos=True).token_ids) == 28


def test_a_quiet_call_survives_a_client_that_pings_every_second_on_both_hops(small):
    pinging = [("grpc.keepalive_time_ms", 1000), ("grpc.http2.max_pings_without_data", 0)]
    direct = shard_pb2.ShardGenerateRequest(
        prompt_ids=[1], max_tokens=16, decoding=pb.Decoding(rule="threshold")
    )
    with (
        grpc.insecure_channel(small.address, pinging) as router,
        grpc.insecure_channel(small.shard.address, pinging) as shard,
    ):
        with small.shard.engine_frozen():
            routed, unrouted = (
                InferenceStub(router).Generate.future(SHORT),
                ShardStub(shard).Generate(direct),
            )
            time.sleep(7)  # gRPC's default hangs up at the third ping too many
        assert len(routed.result().token_ids) == 16
        assert sum(len(progress.token_ids) for progress in unrouted) == 16


def test_the_least_loaded_shard_gets_the_request():
    with Stack(shards=2, **reference_flags("llada2")) as stack:
        streams = [start_endless(stack.client) for _ in range(6)]
        assert [shard.load().running for shard in stack.shards] == [3, 3]
        for events in streams:
            events.close()
