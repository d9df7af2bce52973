"""The admin service, through a router with two shards."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from urllib.request import ProxyHandler, Request, build_opener

import grpc
import pytest
import torch
from safetensors.torch import save_file

from demask import Admin, Client, DemaskError, Reason
from demask_launcher import DiffusionLLMServing, SamplingParams
from demask_shard.models.loading.checkpoint import DEMO_MODEL
from tests.support.checkpoints import DATA, EOS, MASK, copy_checkpoint, reference_flags
from tests.support.servers import Server, Stack, is_serving, wait_until
from tests.support.updates import (
    ADMIN,
    KEY,
    OPTIONS,
    PROMPTS,
    assert_same,
    contents,
    fresh_answers,
    save_adapter,
    served_answers,
    steady_load,
    tensors_in,
    trained_copy,
)

pytestmark = pytest.mark.slow
NAME = "llada2_merged"
NORM = "model.norm.weight"


@pytest.fixture(autouse=True)
def on_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    parent = tmp_path_factory.mktemp("weights")
    return {version: trained_copy(NAME, parent, seed) for seed, version in enumerate("ab")}


@pytest.fixture(scope="module")
def expected(folders):
    return {version: fresh_answers(folder) for version, folder in folders.items()}


@pytest.fixture(scope="module")
def stack():
    flags = reference_flags(NAME, max_running=2, max_waiting=4, step_timeout=600)
    with Stack(2, {"shard_wait": 2}, ADMIN, **flags) as stack:
        yield stack


@pytest.fixture
def admin(stack):
    with Admin(stack.address, api_key=KEY) as admin:
        yield admin


def refusal_of(call, *arguments, **options):
    with pytest.raises(DemaskError) as raised:
        call(*arguments, **options)
    return raised.value


def test_under_load_no_request_is_lost_and_none_mixes_versions(stack, admin, folders, expected):
    admin.update_weights(folders["a"], version="a")
    options = OPTIONS | {"ignore_eos": True}

    def alone(number):
        return number, [stack.client.generate(PROMPTS[number], **options)]

    def group():  # It is larger than a shard's queue, so its answers take turns.
        return 1, stack.client.generate_group(PROMPTS[1], n=8, **options)

    with steady_load([partial(alone, 0), partial(alone, 2), group]) as results:
        for version, weights in [("b", folders["b"]), ("a", tensors_in(folders["a"]))] * 2:
            update = admin.update_weights(weights, version=version)
            assert (update.version, len(update.shards), update.missed) == (version, 2, [])
            assert stack.client.generate(PROMPTS[0], max_tokens=1).weights_version == version
            wait_until(lambda so_far=len(results): len(results) > so_far + 3)  # noqa: B008

    assert {replies[0].weights_version for _, replies in results} == {"a", "b"}
    assert expected["a"] != expected["b"]
    for number, replies in results:
        [version] = {reply.weights_version for reply in replies}
        assert_same(contents(replies), [expected[version][number]] * len(replies))


def test_a_running_answer_finishes_first_and_new_ones_wait_for_as_long(
    stack, admin, folders, expected
):
    admin.update_weights(folders["a"], version="a")
    shard = stack.shard
    ask = partial(
        stack.client.generate, PROMPTS[1], ignore_eos=True, shard=shard.address, **OPTIONS
    )
    with ThreadPoolExecutor() as threads:
        with shard.engine_frozen():
            running = threads.submit(ask)
            wait_until(lambda: shard.load().work)
            updating = threads.submit(admin.update_weights, folders["b"], version="b")
            wait_until(lambda: not any(each.ready for each in stack.client.shards()))
            waiting = threads.submit(ask)
            # The other update waits for its turn for longer than --shard-wait.
            assert (
                refusal_of(admin.update_weights, folders["a"]).reason == Reason.UPDATE_IN_PROGRESS
            )
        updating.result()
        replies = [running.result(), waiting.result()]
    assert [reply.weights_version for reply in replies] == ["a", "b"]
    assert_same(contents(replies), [expected["a"][1], expected["b"][1]])


def test_more_calls_than_the_queues_hold_outlast_an_update(stack, admin, folders):
    admin.update_weights(folders["a"], version="a")
    ask = partial(stack.client.generate, PROMPTS[0], ignore_eos=True, **OPTIONS)
    with ThreadPoolExecutor(32) as threads:
        with stack.shards[0].engine_frozen(), stack.shards[1].engine_frozen():
            running = [threads.submit(ask, shard=shard.address) for shard in stack.shards]
            wait_until(lambda: all(shard.load().work for shard in stack.shards))
            updating = threads.submit(admin.update_weights, folders["b"], version="b")
            wait_until(lambda: not any(each.ready for each in stack.client.shards()))
            waiting = [threads.submit(ask) for _ in range(20)]  # The shards have 12 places.
            wait_until(lambda: stack.client.status().in_flight == 22)
        updating.result()
    assert {each.result().weights_version for each in running} == {"a"}
    assert {each.result().weights_version for each in waiting} == {"b"}


def test_an_update_that_is_given_up_changes_nothing(stack, admin, folders, expected):
    admin.update_weights(folders["a"], version="a")
    with ThreadPoolExecutor() as threads, stack.shard.engine_frozen():
        running = threads.submit(
            stack.client.generate, PROMPTS[0], max_tokens=1, shard=stack.shard.address
        )
        wait_until(lambda: stack.shard.load().work)
        error = refusal_of(admin.update_weights, folders["b"], timeout=2)
        wait_until(lambda: all(each.ready for each in stack.client.shards()))
    assert error.code == grpc.StatusCode.DEADLINE_EXCEEDED
    assert running.result().weights_version == "a"
    assert_same(served_answers(stack.client), expected["a"])


def bad_updates(folder, parent):
    tensors = tensors_in(folder)
    truncated = shutil.copytree(folder, parent / "truncated")
    file = truncated / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    yield truncated, "truncated or damaged"
    yield parent / "nowhere", "sees no folder"
    yield copy_checkpoint(NAME, parent, rms_norm_eps=0.1), "norm_eps as 0.1"
    yield DATA / "sdar", "model_type as sdar"
    yield tensors | {NORM: tensors[NORM][:-1]}, f"{NORM} has shape"
    yield tensors | {"extra": torch.ones(2)}, "not supported, such as extra"
    yield {name: tensors[name] for name in tensors.keys() - {NORM}}, f"such as {NORM}"
    yield tensors | {NORM: tensors[NORM] / 0}, f"{NORM} is not finite"
    last = max(tensors)
    tensors[last].view(-1)[-1] = torch.nan
    yield tensors, f"{last} is not finite"


def test_a_bad_update_is_refused_and_the_old_weights_serve_on(
    stack, admin, folders, expected, tmp_path
):
    admin.update_weights(folders["a"], version="a")
    for weights, complaint in bad_updates(folders["b"], tmp_path):
        error = refusal_of(admin.update_weights, weights, version="bad")
        assert (error.reason, complaint in error.message) == (Reason.BAD_WEIGHTS, True), error
    assert refusal_of(admin.update_weights).reason == Reason.MISSING_REQUIRED_PARAMETER
    assert refusal_of(admin.update_weights, folders["b"], version="a\nb").field == "version"
    assert refusal_of(admin.update_weights, {NORM: [1.0]}).field == "weights"
    assert refusal_of(admin.update_weights, folders["b"], model="other").field == "model"
    assert {shard.weights_version for shard in stack.client.shards()} == {"a"}
    assert_same(served_answers(stack.client), expected["a"])


def test_a_trainer_that_dies_in_mid_transfer_leaves_the_old_weights(
    stack, admin, folders, expected, monkeypatch
):
    admin.update_weights(folders["a"], version="a")
    with monkeypatch.context() as patch:
        patch.setattr("demask.broadcast.Sender._pieces", lambda self: iter(()))
        error = refusal_of(admin.update_weights, tensors_in(folders["b"]))
    assert error.reason == Reason.TRANSFER_FAILED
    assert_same(served_answers(stack.client), expected["a"])


def test_a_timeout_holds_while_the_trainer_waits_in_gloo(stack, admin, folders, monkeypatch):
    is_over = threading.Event()
    with monkeypatch.context() as patch:
        patch.setattr("demask.broadcast.Sender._send", lambda *_: is_over.wait())
        error = refusal_of(admin.update_weights, tensors_in(folders["b"]), timeout=0.5)
        is_over.set()
    assert error.code == grpc.StatusCode.DEADLINE_EXCEEDED
    assert admin.update_weights(tensors_in(folders["a"]), version="a").version == "a"


def test_an_update_can_be_bare_tensors_or_an_adapter(stack, admin, folders, expected, tmp_path):
    (tmp_path / "bare").mkdir()
    tensors = tensors_in(folders["b"])
    save_file(
        {name: each.float() for name, each in tensors.items()},
        tmp_path / "bare" / "model.safetensors",
    )
    version = admin.update_weights(tmp_path / "bare").version
    assert (
        version
        == admin.update_weights(folders["b"]).version
        == stack.client.model_info().weights_version
    )
    assert_same(served_answers(stack.client), expected["b"])

    module = "model.layers.1.attention.query_key_value"
    adapter = save_adapter(tmp_path / "adapter", {module: tensors[f"{module}.weight"].shape})
    admin.update_weights(adapter)
    assert_same(served_answers(stack.client), fresh_answers(NAME, adapter=str(adapter)))
    admin.update_weights(folders["b"], adapter=adapter)
    merged = fresh_answers(folders["b"], adapter=str(adapter))
    assert merged != expected["b"]
    assert_same(served_answers(stack.client), merged)


def test_shards_sleep_take_an_update_and_wake(stack, admin, folders, expected):
    admin.update_weights(folders["a"], version="a")
    assert len(admin.sleep().shards) == len(admin.sleep().shards) == 2
    assert all(shard.asleep and not shard.ready for shard in stack.client.shards())
    assert is_serving(stack.address) and is_serving(stack.shard.address)
    assert "asleep" in refusal_of(stack.client.generate, PROMPTS[0]).message
    admin.wake()
    admin.wake()
    assert_same(served_answers(stack.client), expected["a"])

    admin.sleep()
    admin.update_weights(folders["a"])
    admin.update_weights(tensors_in(folders["b"]), version="b")
    admin.wake()
    assert_same(served_answers(stack.client), expected["b"])


def test_the_cache_can_be_flushed(stack, admin):
    def cached_tokens():
        reply = stack.client.generate(PROMPTS[2], max_tokens=1, shard=stack.shard.address)
        return reply.usage.cached_tokens

    cached_tokens()
    assert cached_tokens() == 64
    admin.flush_cache()
    assert cached_tokens() == 0
    stack.shard.wait_idle()


def test_only_the_admin_key_opens_the_service(stack, reference):
    for address, key, reason in [
        (stack.address, None, Reason.INVALID_API_KEY),
        (stack.shard.address, "another", Reason.INVALID_API_KEY),
        (reference.address, KEY, Reason.ADMIN_OFF),
        (reference.shard.address, None, Reason.ADMIN_OFF),
    ]:
        with Admin(address, api_key=key) as admin:
            assert refusal_of(admin.sleep).reason == reason


def test_a_shard_that_restarts_waits_for_its_update(stack, admin, folders, expected):
    admin.update_weights(folders["b"], version="b")
    with (
        Server("shard", ADMIN, **reference_flags(NAME)) as restarted,
        Server("router", ADMIN, shard=(restarted.address, stack.shard.address)) as router,
        Client(router.address) as client,
    ):
        wait_until(lambda: router.log.count("is ready") == 2)
        assert [shard.ready for shard in client.shards()] == [False, True]
        assert {client.generate(PROMPTS[0], max_tokens=1).shard for _ in range(8)} == {
            stack.shard.address
        }
        with Admin(restarted.address, api_key=KEY) as direct:
            direct.update_weights(tensors_in(folders["b"]), version="b")
        wait_until(lambda: all(shard.ready for shard in client.shards()))
        reply = client.generate(PROMPTS[0], ignore_eos=True, shard=restarted.address, **OPTIONS)
        assert_same(contents([reply]), expected["b"][:1])

        # An update through the other router leaves this one's second shard behind.
        admin.update_weights(folders["a"], version="a")
        wait_until(lambda: [shard.ready for shard in client.shards()] == [False, True])
        assert_same(served_answers(client), expected["a"])


def test_every_http_reply_names_its_version():
    chat = [{"role": "user", "content": "Sort 3, 1, 2"}]
    bodies = {
        "chat/completions": {"messages": chat},
        "completions": {"prompt": "Sort 3, 1", "echo": True, "logprobs": 1, "max_tokens": 4},
        "responses": {"input": chat},
        "messages": {"messages": chat, "max_tokens": 8},
    }
    with Server("serve", ADMIN, http_port=0) as server, Admin(server.address, api_key=KEY) as admin:
        admin.update_weights(DEMO_MODEL, version="step-1")
        for route, body in bodies.items():
            url = f"{server.http_url.removesuffix('/v1')}/v1/{route}"
            request = Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
            with build_opener(ProxyHandler({})).open(request) as reply:
                assert json.load(reply)["weights_version"] == "step-1"


def test_dinfers_class_reaches_the_engines_options_and_the_admin_service(folders, tmp_path):
    module = "model.layers.1.attention.dense"
    shape = tensors_in(DATA / NAME)[f"{module}.weight"].shape
    adapter = save_adapter(tmp_path / "adapter", {module: shape})
    for options, complaint in [
        ({"adaptor": adapter}, "has no 'adaptor'"),
        ({"tp": 2}, "use tpep_size"),
        ({"dtype": "int4"}, "must be one of"),
        ({"max_running": "2"}, "takes int"),
    ]:
        with pytest.raises(ValueError, match=complaint):
            DiffusionLLMServing(DATA / NAME, engine_options=options)

    params = SamplingParams(mask_id=MASK, eos_id=EOS)
    with (
        DiffusionLLMServing(
            DATA / NAME,
            None,
            params,
            num_gpus=0,
            engine_options={"adapter": adapter},
            admin_key=KEY,
        ) as server,
        Client(server.address) as client,
        Admin(server.address, api_key=KEY) as admin,
    ):
        assert_same(served_answers(client), fresh_answers(NAME, adapter=str(adapter)))
        admin.update_weights(folders["a"])
        assert_same(served_answers(client), fresh_answers(folders["a"]))


def test_a_group_keeps_its_weights_through_a_pause_that_is_given_up(
    stack, admin, folders, expected
):
    admin.update_weights(folders["a"], version="a")
    shard = stack.shard
    options = OPTIONS | {"ignore_eos": True, "shard": shard.address}
    with ThreadPoolExecutor() as threads:
        with shard.engine_frozen():
            # Most of its answers are not on the shard yet, whose queue is full.
            group = threads.submit(stack.client.generate_group, PROMPTS[0], n=12, **options)
            wait_until(lambda: shard.load().work)
            sleeping = threads.submit(refusal_of, admin.sleep, timeout=3)
            wait_until(lambda: shard.load().paused or sleeping.done())
            updating = threads.submit(admin.update_weights, folders["b"], version="b")
            sleeping.result()
            wait_until(lambda: shard.load().paused)
        updating.result()
    assert_same(contents(group.result()), [expected["a"][0]] * 12)
    assert_same(served_answers(stack.client), expected["b"])
