"""Clients, routers and shards of a release and of today work together, as in a rolling upgrade."""

import itertools

import grpc
import pytest

from demask import Client
from demask.v1 import shard_pb2, shard_pb2_grpc
from tests.compat.versions import TODAY
from tests.support.servers import user, wait_until

AGES = ["old", "new"]
# Each mix is the age of a client, a router and a shard. All old is what the others must match.
MIXES = [mix for mix in itertools.product(AGES, repeat=3) if "new" in mix]


@pytest.fixture(scope="module")
def expected(release, routers):
    """What the release's client gets from the release's router and shard."""
    return release.run_script("call_router.py", routers["old", "old"].address)


def assert_same_answer(answer, expected):
    # Adding the same numbers in another order may change the last digits of a log-probability.
    logprobs = pytest.approx(expected["logprobs"], abs=1e-3)
    assert answer == {**expected, "logprobs": logprobs}


def assert_drafts_lead_to_the_answer(results):
    """A server may skip drafts when its caller is slow, so two runs need not have the same ones."""
    answer_ids = results["answers"]["streamed"]["token_ids"]
    drafts = results["drafts"]
    assert any(True in draft["masked"] and False in draft["masked"] for draft in drafts)
    for draft in drafts:
        assert len(draft["pieces"]) == len(draft["token_ids"])
        assert draft["masked"] == [token == results["mask_id"] for token in draft["token_ids"]]
        # The last block's draft runs past the end of the answer.
        for drafted, final in zip(draft["token_ids"], answer_ids[draft["offset"] :], strict=False):
            assert drafted in (final, results["mask_id"])


def test_the_release_alone_gives_the_right_answers(expected):
    answers = expected["answers"]
    assert answers["unary"]["text"].endswith("The answer is 39.")
    assert len(answers["unary"]["logprobs"]) == len(answers["unary"]["token_ids"])
    assert_same_answer(answers["streamed"], answers["unary"])
    assert_same_answer(answers["sampled and streamed"], answers["sampled"])
    assert answers["sampled"]["token_ids"] != answers["another seed"]["token_ids"]
    assert expected["refusal"] == "INVALID_ARGUMENT"
    assert_drafts_lead_to_the_answer(expected)


@pytest.mark.parametrize(("client", "router", "shard"), MIXES)
def test_every_mix_gives_the_same_answers(versions, routers, expected, client, router, shard):
    results = versions[client].run_script("call_router.py", routers[router, shard].address)
    for name, answer in results["answers"].items():
        assert_same_answer(answer, expected["answers"][name])
    for name in ("prompt_ids", "prompt_text", "mask_id", "refusal"):
        assert results[name] == expected[name]
    assert_drafts_lead_to_the_answer(results)


def fingerprint_of(shard):
    with grpc.insecure_channel(shard.address) as channel:
        stub = shard_pb2_grpc.ShardStub(channel)
        return stub.Describe(shard_pb2.DescribeRequest(), timeout=10).fingerprint


def assert_same_fingerprint(old_shard, new_shard):
    old, new = fingerprint_of(old_shard), fingerprint_of(new_shard)
    assert old
    assert new == old, "a router would keep new shards out until the last old one is gone"


@pytest.mark.parametrize("age", AGES)
def test_a_router_pools_an_old_and_a_new_shard(versions, shards, age):
    assert_same_fingerprint(shards["old"], shards["new"])
    addresses = (shards["old"].address, shards["new"].address)
    with versions[age].start("router", shard=addresses, balance="round-robin") as router:
        versions[age].check_server(router)
        with Client(router.address) as client:
            wait_until(lambda: [shard.ready for shard in client.shards()] == [True, True])
            replies = [client.generate(user("Sort 5, 3, 9, 1")) for _ in addresses]
    assert {reply.shard for reply in replies} == set(addresses)
    assert {reply.text for reply in replies} == {"1, 3, 5, 9"}


@pytest.mark.parametrize("family", ["llada", "llada_moe", "llada2", "sdar"])
def test_other_models_keep_their_fingerprints(release, family):
    """Each family reads its config in its own way, so the demo model cannot stand for them all."""
    # These checkpoints have no tokenizer to take the ids from.
    flags = {"model": release.root / "tests" / "data" / family, "mask_id": 1, "stop_id": 2}
    with release.start("shard", **flags) as old, TODAY.start("shard", **flags) as new:
        release.check_server(old)
        TODAY.check_server(new)
        assert_same_fingerprint(old, new)
