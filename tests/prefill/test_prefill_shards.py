"""Prefill shards, over real NIXL on loopback."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import grpc
import pytest

from demask import Admin, Client
from demask.v1 import inference_pb2, shard_pb2, shard_pb2_grpc
from tests.support.checkpoints import random_prompt, reference_flags
from tests.support.servers import Server, generate_all, run_demask, wait_until
from tests.support.updates import ADMIN, KEY, trained_copy

LOOPBACK = {"UCX_TLS": "tcp,self,cuda_copy", "UCX_NET_DEVICES": "lo", **ADMIN}
NAME, LENGTH, WHOLE_PAGES = "llada2_merged", 205, 192
OPTIONS = {"max_tokens": 40, "ignore_eos": True, "logprobs": True}


class Fleet(ExitStack):
    def __init__(self, family=NAME, lender=None, decoder=None, **flags):
        super().__init__()
        with ExitStack() as starting:
            flags = reference_flags(family, kv_tokens=2048, step_timeout=600, **flags)
            self.lender, self.decoder = (
                starting.enter_context(Server("shard", LOOPBACK, **flags | own))
                for own in ({"role": "prefill", **(lender or {})}, decoder or {})
            )
            shards = (self.lender.address, self.decoder.address)
            self.router = starting.enter_context(
                Server(
                    "router",
                    ADMIN,
                    shard=shards,
                    prefill_min_tokens=100,
                    shard_timeout=60,
                    prefill_timeout=600,
                )
            )
            wait_until(lambda: self.router.log.count("is ready") == 2)
            self.client = starting.enter_context(Client(self.router.address))
            self.push(starting.pop_all())

    def assert_right(self, reply, prompt, **options):
        """A pinned request uses no prefill shard, and with a salt of its own it shares no page."""
        plain = OPTIONS | options | {"shard": self.decoder.address, "cache_salt": reply.request_id}
        expected = self.client.generate(prompt, **plain)
        assert expected.usage.cached_tokens == 0
        assert (reply.token_ids, reply.shard) == (expected.token_ids, self.decoder.address)
        assert reply.logprobs == pytest.approx(expected.logprobs, abs=1e-3)

    @contextmanager
    def pulling(self, prompt):
        """Yields a call whose pull has begun and cannot go on, since the lender is frozen."""
        with ThreadPoolExecutor() as threads, ExitStack() as lender_frozen:
            with self.decoder.engine_frozen():
                call = threads.submit(self.client.generate, prompt, **OPTIONS)
                wait_until(lambda: self.decoder.load().work)
                lender_frozen.enter_context(self.lender.engine_frozen())
            wait_until(lambda: self.decoder.load().running or call.done())
            yield call


@pytest.fixture(scope="module")
def fleet():
    with Fleet() as fleet:
        yield fleet
        fleet.lender.wait_idle()
        fleet.decoder.wait_idle()


def test_the_decoding_shard_reads_only_the_last_block_and_answers_the_same(fleet):
    prompt, before = random_prompt(LENGTH), fleet.lender.load().forwards
    reply = fleet.client.generate(prompt, **OPTIONS)
    assert reply.stats.pulled_tokens == reply.usage.cached_tokens == WHOLE_PAGES
    fleet.lender.wait_idle()
    assert fleet.lender.load().forwards == before + 1  # It has decoded nothing.
    fleet.assert_right(reply, prompt)

    longer = prompt + random_prompt(100)
    reply = fleet.client.generate(longer, **OPTIONS)
    assert (reply.stats.pulled_tokens, reply.usage.cached_tokens) == (96, 288)
    fleet.assert_right(reply, longer)


def test_a_short_prompt_goes_straight_to_the_decoding_shard(fleet):
    before = fleet.lender.load().forwards
    replies = generate_all(fleet.router.address, [(random_prompt(99), OPTIONS)] * 4)
    assert {reply.shard for reply in replies} == {fleet.decoder.address}
    assert fleet.lender.load().forwards == before


def test_more_prompts_than_either_cache_holds_are_all_answered_right(fleet):
    requests = [
        (random_prompt(150 + 10 * number, 1), {"block_length": (32, 8, 7)[number % 3]})
        for number in range(16)
    ]
    replies = generate_all(
        fleet.router.address, [(prompt, OPTIONS | own) for prompt, own in requests]
    )
    assert any(reply.stats.pulled_tokens for reply in replies)
    for reply, (prompt, own) in zip(replies, requests, strict=True):
        fleet.assert_right(reply, prompt, **own)


@pytest.mark.parametrize("fault", ["none", "ended", "other tokens", "other salt", "garbled"])
def test_only_a_live_loan_of_the_same_prompt_is_kept(fleet, fault):
    prompt = random_prompt(LENGTH, fault)
    decoding = inference_pb2.Decoding()
    decoding.CopyFrom(fleet.client.model_info().defaults)
    request = shard_pb2.ShardGenerateRequest(prompt_ids=prompt, max_tokens=19, decoding=decoding)
    with (
        grpc.insecure_channel(fleet.lender.address) as to_lender,
        grpc.insecure_channel(fleet.decoder.address) as to_decoder,
    ):
        lent = shard_pb2.ShardGenerateRequest(prefill_only=True)
        lent.MergeFrom(request)
        lent.prompt_ids[0] += fault == "other tokens"
        lent.cache_salt = "other" if fault == "other salt" else ""
        holding = shard_pb2_grpc.ShardStub(to_lender).Generate(lent)
        request.loan.CopyFrom(next(holding).loan)
        if fault == "ended":
            holding.cancel()
            fleet.lender.wait_idle()
        if fault == "garbled":
            request.loan.ranks[0].agent = b"garbled"
        [answer] = shard_pb2_grpc.ShardStub(to_decoder).Generate(request)
        holding.cancel()
    assert answer.stats.pulled_tokens == (WHOLE_PAGES if fault == "none" else 0)
    alone = {"shard": fleet.decoder.address, "cache_salt": fault}
    expected = fleet.client.generate(prompt, max_tokens=19, ignore_eos=True, **alone)
    assert list(answer.token_ids) == expected.token_ids


def test_killing_the_prefill_shard_in_mid_transfer_loses_nothing_and_leaks_no_page():
    with Fleet(pull_timeout=600) as fleet:
        assert fleet.client.generate(random_prompt(LENGTH), **OPTIONS).stats.pulled_tokens
        prompt = random_prompt(LENGTH, 1)
        with fleet.pulling(prompt) as call:
            assert not call.done()
            fleet.lender.process.kill()
            reply = call.result()
        assert (reply.stats.pulled_tokens, reply.failovers) == (0, 0)
        fleet.assert_right(reply, prompt)
        assert fleet.client.generate(random_prompt(LENGTH, 2), **OPTIONS).token_ids
        fleet.decoder.wait_idle()


def test_prompts_that_its_loans_leave_no_room_for_do_not_wait_for_them():
    prompts = [random_prompt(1300, seed) for seed in range(2)]  # A cache holds one.
    with Fleet() as fleet, ThreadPoolExecutor() as threads:
        with fleet.decoder.engine_frozen():
            calls = [threads.submit(fleet.client.generate, each, **OPTIONS) for each in prompts]
            wait_until(lambda: fleet.client.shards()[1].requests == 2)
            assert "OVERLOADED" in fleet.router.log
            fleet.decoder.process.kill()  # Now the prefill shard needs the pages that it has lent.
        assert {call.result().shard for call in calls} == {fleet.lender.address}
        fleet.lender.wait_idle()


def test_the_router_waits_for_a_prefill_shard_only_so_long(fleet):
    shards = (fleet.lender.address, fleet.decoder.address)
    with Server("router", shard=shards, prefill_min_tokens=100, prefill_timeout=0.5) as router:
        wait_until(lambda: router.log.count("is ready") == 2)
        with Client(router.address) as client, fleet.lender.engine_frozen():
            reply = client.generate(random_prompt(LENGTH, 7), **OPTIONS)
    assert (len(reply.token_ids), reply.stats.pulled_tokens) == (40, 0)


def test_a_frozen_prefill_shard_costs_the_timeout_and_writes_nothing_later():
    with Fleet(pull_timeout=3) as fleet:
        prompt = random_prompt(LENGTH)
        with fleet.pulling(prompt) as call:
            reply = call.result()
        assert "outlasted --pull-timeout" in fleet.decoder.log
        fleet.assert_right(reply, prompt)
        fleet.assert_right(fleet.client.generate(prompt, **OPTIONS), prompt)
        fleet.decoder.wait_idle()


def test_pages_follow_an_update_and_a_sleep_and_a_lone_prefill_shard_decodes(tmp_path):
    prompt = random_prompt(LENGTH)
    with Fleet() as fleet, Admin(fleet.router.address, api_key=KEY) as admin:
        first = fleet.client.generate(prompt, **OPTIONS)
        admin.update_weights(trained_copy(NAME, tmp_path, 1), version="new")
        admin.sleep()
        admin.wake()
        wait_until(lambda: all(shard.ready for shard in fleet.client.shards()))
        reply = fleet.client.generate(prompt, **OPTIONS)
        assert reply.stats.pulled_tokens == WHOLE_PAGES and reply.logprobs != first.logprobs
        fleet.assert_right(reply, prompt)
        fleet.decoder.stop()
        assert fleet.client.generate(prompt, **OPTIONS).token_ids == reply.token_ids


@pytest.mark.parametrize(
    ("family", "lender", "decoder"),
    [
        ("nemotron", {}, {}),
        pytest.param("fast_dllm", {}, {}, marks=pytest.mark.long),
        pytest.param(NAME, {"tp": 2}, {"tp": 2, "ep": 2}, marks=pytest.mark.long),
        pytest.param(
            NAME, {"tp": 2, "dp_attention": 2}, {"tp": 2, "dp_attention": 2}, marks=pytest.mark.long
        ),
        pytest.param(NAME, {"device": "cuda"}, {"device": "cuda"}, marks=pytest.mark.gpu),
    ],
)
def test_other_loops_and_splits(family, lender, decoder):
    with Fleet(family, lender, decoder, dtype="float32", step_tokens=256) as fleet:
        prompts = [random_prompt(LENGTH, seed) for seed in range(4)]
        replies = generate_all(fleet.router.address, [(prompt, OPTIONS) for prompt in prompts])
        for reply, prompt in zip(replies, prompts, strict=True):
            assert reply.stats.pulled_tokens == WHOLE_PAGES
            fleet.assert_right(reply, prompt)


def test_a_split_that_does_not_match_is_named_and_not_used():
    with Fleet(decoder={"tp": 2}) as fleet:
        reason = "--tp over --dp-attention is 2 there, not 1"
        status = json.loads(run_demask("status", "--json", address=fleet.router.address).stdout)
        assert reason in fleet.router.log and reason in status["shards"][0]["problem"]
        assert fleet.client.generate(random_prompt(LENGTH), **OPTIONS).stats.pulled_tokens == 0
        assert fleet.lender.load().forwards == 0


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (reference_flags("llada"), b"has full attention"),
        (reference_flags("gemma"), b"has sliding layers"),
        ({"prefix_cache": False}, b"--no-prefix-cache"),
    ],
)
def test_what_cannot_lend_is_refused_by_name(flags, cause):
    result = run_demask("shard", role="prefill", port=0, device="cpu", **flags)
    assert result.returncode == 1 and cause in result.stderr
