"""One router in front of several models, and a change from one to another."""

from contextlib import ExitStack

import grpc
import openai
import pytest

from demask import Client, DemaskError
from tests.support.checkpoints import DATA, copy_checkpoint, edit_weights, reference_flags
from tests.support.servers import Server, free_port, is_serving, user, wait_until

SORT = user("Sort 5, 3, 9, 1")
SHORT = {"max_tokens": 4, "ignore_eos": True}
ENDLESS = {"max_tokens": 20_000, "ignore_eos": True, "rule": "fixed", "steps": 32}


def wait_for_shards(client, ready):
    wait_until(lambda: [shard.ready for shard in client.shards()] == ready)


@pytest.fixture(scope="module")
def fleet(demo, reference):
    """The demo model twice, once under a name of its own, and a model without a tokenizer."""
    flags = {"served_model_name": "acme/hasty", "threshold": 0.3, "context_length": 512}
    with Server("shard", dtype="bfloat16", **flags) as hasty:
        # The youngest shard is listed first, so that the order of the list cannot be what counts.
        addresses = (hasty.address, reference.shard.address, demo.shard.address)
        with (
            Server("router", shard=addresses, http_port=0) as router,
            Client(router.address) as client,
        ):
            wait_for_shards(client, [True] * 3)
            router.client = client
            router.shard_of = {shard.model: shard.address for shard in client.shards()}
            yield router


def test_a_name_chooses_the_model_with_its_own_shards_and_defaults(fleet):
    assert set(fleet.shard_of) == {"acme/hasty", "llada2", "demask-demo"}
    for name, address in fleet.shard_of.items():
        replies = [fleet.client.generate([5, 6], model=name, **SHORT) for _ in range(4)]
        assert {(reply.model, reply.shard) for reply in replies} == {(name, address)}
        assert fleet.client.generate([5, 6], shard=address, **SHORT).model == name
    assert fleet.client.model_info(model="hasty").defaults.threshold == 0.3
    assert fleet.client.model_info(model="demask-demo").defaults.threshold > 0.3
    assert fleet.client.tokenize("1, 2", model="hasty")
    with pytest.raises(DemaskError, match="needs a tokenizer"):
        fleet.client.detokenize([5], model="llada2")


def test_a_call_that_names_no_model_gets_the_one_served_longest(fleet):
    names = [info.name for info in fleet.client.models()]
    assert sorted(names) == sorted(fleet.shard_of)
    assert names[-1] == "acme/hasty"
    assert fleet.client.generate([5, 6], **SHORT).model == names[0]
    assert fleet.client.model_info().name == names[0]


def test_replies_and_model_info_tell_what_answered(fleet):
    info = fleet.client.model_info(model="hasty")
    reply = fleet.client.generate(SORT, model="hasty")
    last = list(fleet.client.stream(SORT, model="hasty"))[-1]
    for each in (info, reply, last):
        assert (each.dtype, each.quantization, each.revision) == ("bfloat16", "none", "")
    assert info.name == reply.model == last.model == "acme/hasty"
    assert fleet.client.generate(SORT, model="demask-demo").dtype == "float32"


def test_http_lists_the_models_and_chooses_among_them(fleet):
    with openai.OpenAI(base_url=fleet.http_url, api_key="unused", max_retries=0) as api:
        lengths = {model.id: model.max_model_len for model in api.models.list()}
        assert lengths == {"acme/hasty": 512, "llada2": 32768, "demask-demo": 2048}
        assert api.models.retrieve("acme/hasty").dtype == "bfloat16"
        for name, dtype in (("acme/hasty", "bfloat16"), ("demask-demo", "float32")):
            reply = api.chat.completions.create(model=name, messages=SORT)
            assert (reply.model, reply.dtype) == (name, dtype)


def test_a_name_that_is_not_served_is_refused(fleet):
    with pytest.raises(DemaskError, match=r"'gpt-4' is not served.*acme/hasty") as raised:
        fleet.client.generate(SORT, model="gpt-4")
    error = raised.value
    assert (error.code, error.reason) == (grpc.StatusCode.NOT_FOUND, "MODEL_NOT_FOUND")
    with pytest.raises(DemaskError, match="serves llada2, not 'hasty'"):
        fleet.client.generate(SORT, model="hasty", shard=fleet.shard_of["llada2"])


def test_a_change_of_model_needs_no_outage_and_moves_no_stream():
    with ExitStack() as stack:
        old = stack.enter_context(Server("shard", **reference_flags("llada2", drain_timeout=600)))
        late_port = free_port()
        addresses = (old.address, f"127.0.0.1:{late_port}")
        router = stack.enter_context(Server("router", shard=addresses, shard_wait=600))
        client = stack.enter_context(Client(router.address))
        stack.enter_context(Server("shard", **reference_flags("sdar", port=late_port)))
        wait_for_shards(client, [True, True])
        assert client.generate([1], **SHORT).model == "llada2"

        stream = client.stream([1], **ENDLESS)
        next(stream)
        old.process.terminate()
        wait_until(lambda: is_serving(old.address) is False)
        assert client.generate([1], timeout=30, **SHORT).model == "sdar"
        assert [info.name for info in client.models()] == ["sdar"]
        with pytest.raises(DemaskError, match="UNAVAILABLE: no shard"):
            client.generate([1], model="llada2", timeout=1, **SHORT)

        # Another model takes the old one's address, so the stream has nothing left to wait for.
        old.process.kill()
        old.process.wait()
        port = int(old.address.rpartition(":")[2])
        stack.enter_context(Server("shard", **reference_flags("sdar", port=port)))
        with pytest.raises(DemaskError, match="UNAVAILABLE"):
            list(stream)
        wait_for_shards(client, [True, True])
        with pytest.raises(DemaskError, match="NOT_FOUND"):
            client.generate([1], model="llada2", **SHORT)


def test_of_two_weights_with_one_name_the_older_answers_while_it_is_ready(tmp_path):
    tuned = copy_checkpoint("llada2_merged", tmp_path)
    edit_weights(tuned, lambda tensors: tensors["model.layers.1.attention.dense.weight"].mul_(1.5))
    with ExitStack() as stack:
        old = stack.enter_context(Server("shard", **reference_flags("llada2_merged")))
        assert old.address
        new = stack.enter_context(Server("shard", **reference_flags(tuned)))
        router = stack.enter_context(Server("router", shard=(new.address, old.address)))
        client = stack.enter_context(Client(router.address))
        wait_for_shards(client, [True, True])

        def answering_shards():
            names = [None, "llada2_merged"] * 4
            return {client.generate([1], model=name, **SHORT).shard for name in names}

        assert answering_shards() == {old.address}
        assert [info.name for info in client.models()] == ["llada2_merged"]
        assert "differ in weights" in router.log
        old.stop()
        assert answering_shards() == {new.address}


def test_a_name_that_moves_to_new_weights_leaves_the_old_ones(reference, tmp_path):
    """At first "canary" is a second name for the weights that the reference shard serves."""
    canary = tmp_path / "canary"
    canary.symlink_to(DATA / "llada2")
    flags = reference_flags(canary, port=free_port())
    addresses = (reference.shard.address, f"127.0.0.1:{flags['port']}")
    with Server("router", shard=addresses) as router, Client(router.address) as client:
        with Server("shard", **flags):
            wait_for_shards(client, [True, True])
        wait_for_shards(client, [True, False])
        assert client.model_info(model="canary").family == "llada2"

        canary.unlink()
        canary.symlink_to(DATA / "sdar")
        with Server("shard", **flags) as new:
            wait_for_shards(client, [True, True])
            assert client.generate([1], model="canary", **SHORT).shard == new.address
        wait_for_shards(client, [True, False])
        assert client.model_info(model="canary").family == "sdar"
