"""Clients, routers and shards of a release and of today work together, as in a rolling upgrade."""

import itertools
from contextlib import ExitStack

import pytest

from demask import Client, DemaskError
from tests.compat.versions import TODAY
from tests.support.servers import free_port, is_serving, user, wait_until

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


@pytest.mark.parametrize("option", [{"choice": ["a"]}, {"min_tokens": 2}, {"top_logprobs": 2}])
def test_an_old_shard_is_sent_nothing_that_it_would_ignore(routers, option):
    with Client(routers["new", "old"].address) as client, pytest.raises(DemaskError) as refusal:
        client.generate(user("Sort 5, 3, 9, 1"), **option)
    assert (refusal.value.reason, refusal.value.field) == ("UNSUPPORTED_PARAMETER", *option)


def test_an_upgrade_of_shards_is_a_change_of_weights_and_old_streams_drain(release, same_model):
    """The release hashed only a sample of the weights, so its shards cannot join today's pool."""
    sort = user("Sort 5, 3, 9, 1")
    long_answer = {"max_tokens": 512, "ignore_eos": True, "rule": "fixed", "steps": 32}
    with ExitStack() as stack:
        old = stack.enter_context(release.start("shard", drain_timeout=600, step_timeout=600))
        new_port = free_port()
        addresses = (old.address, f"127.0.0.1:{new_port}")
        router = stack.enter_context(TODAY.start("router", shard=addresses))
        client = stack.enter_context(Client(router.address))
        new = stack.enter_context(TODAY.start("shard", port=new_port, **same_model))
        release.check_server(old)
        TODAY.check_server(new)
        wait_until(lambda: [shard.ready for shard in client.shards()] == [True, True])
        assert old.fingerprint() != new.fingerprint()
        assert {client.generate(sort).shard for _ in range(4)} == {old.address}

        stream = client.stream(sort, **long_answer)
        events = [next(stream)]
        with old.engine_frozen():
            old.process.terminate()
            wait_until(lambda: is_serving(old.address) is False)
            reply = client.generate(sort, timeout=30)
        assert (reply.shard, reply.text) == (new.address, "1, 3, 5, 9")
        events += stream
        assert sum(len(event.token_ids) for event in events) == long_answer["max_tokens"]
        assert (events[-1].shard, events[-1].failovers) == (old.address, 0)
        assert old.process.wait(60) == 0
