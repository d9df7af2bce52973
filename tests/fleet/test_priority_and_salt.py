"""How `priority` and `cache_salt` reach a shard, and which shards may be sent them."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import openai
import pytest

from demask import Client, DemaskError
from demask.v1 import inference_pb2 as pb
from demask.v1 import shard_pb2, shard_pb2_grpc
from demask_common.checks import MAX_SALT_CHARACTERS
from demask_shard.models.loading.checkpoint import Checkpoint
from demask_shard.models.loading.vocabulary import Vocabulary
from demask_shard.server.description import describe
from demask_shard.server.options import ShardConfig, ShardOptions
from demask_shard.sglang_engine.arguments import engine_arguments, restrict
from demask_shard.sglang_engine.folder import SglangCheckpoint
from tests.support.servers import (
    Server,
    Stack,
    free_port,
    generate_all,
    run_demask,
    user,
    wait_until,
)

SALT = "salt-of-a-tenant-é"
BOTH = {"priority": -7, "cache_salt": SALT}
OLDER = {"has_priority": False, "has_cache_salt": False}


def demo_description():
    checkpoint = Checkpoint(None)
    model = describe(checkpoint, Vocabulary(checkpoint), ShardConfig(ShardOptions()))
    model.context_length = 2048
    return model


class RecordingShard(shard_pb2_grpc.ShardServicer):
    """A shard without a model.

    It keeps the requests that it gets, and answers each with one token.
    """

    def __init__(self, port=0, **differences):
        self.requests = []
        self.last_words = None  # If set, it sends this message and then fails the call.
        self._model = demo_description()
        for name, value in differences.items():
            setattr(self._model, name, value)
        self._server = grpc.server(ThreadPoolExecutor(8))
        shard_pb2_grpc.add_ShardServicer_to_server(self, self._server)
        port = self._server.add_insecure_port(f"127.0.0.1:{port}")
        self.address = f"127.0.0.1:{port}"

    def Describe(self, request, context):
        return shard_pb2.DescribeResponse(model=self._model, fingerprint="demo")

    def FetchTokenizer(self, request, context):
        for name, data in Vocabulary(Checkpoint(None)).files().items():
            yield shard_pb2.FetchTokenizerResponse(name=name, data=data)

    def WatchLoad(self, request, context):
        while context.is_active():
            yield shard_pb2.WatchLoadResponse(ready=True)
            time.sleep(0.05)

    def Generate(self, request, context):
        self.requests.append(request)
        if self.last_words:
            message, self.last_words = self.last_words, None
            yield message
            context.abort(grpc.StatusCode.UNAVAILABLE, "it failed")
        yield shard_pb2.ShardGenerateResponse(
            token_ids=[50],
            finish_reason=pb.FINISH_REASON_LENGTH,
            stats=pb.Stats(steps=2, preemptions=1, experts_touched=4),
        )

    def take_received(self):
        received = [
            {"priority": each.priority, "cache_salt": each.cache_salt} for each in self.requests
        ]
        self.requests.clear()
        return received

    def stop(self):
        self._server.stop(0).wait()

    def __enter__(self):
        self._server.start()
        return self

    def __exit__(self, *_):
        self.stop()


@contextmanager
def routing(*addresses, **flags):
    with Server("router", shard=addresses, **flags) as router, Client(router.address) as client:
        yield router, client


def wait_ready(client, count):
    wait_until(lambda: sum(shard.ready for shard in client.shards()) == count)


@pytest.fixture(scope="module")
def recorded():
    with RecordingShard() as shard, routing(shard.address, http_port=0) as (router, client):
        yield shard, router, client


def test_both_clients_send_them_and_the_default_is_neither(recorded):
    shard, router, client = recorded
    client.generate([5], **BOTH)
    list(client.stream([5], **BOTH))
    generate_all(router.address, [([5], BOTH)])
    client.generate([5])
    assert shard.take_received() == [BOTH, BOTH, BOTH, {"priority": 0, "cache_salt": ""}]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # OpenAI's client deprecates one route.
def test_both_http_routes_send_them_with_every_choice(recorded):
    shard, router, _ = recorded
    with openai.OpenAI(base_url=router.http_url, api_key="unused", max_retries=0) as api:
        api.chat.completions.create(model="", messages=user("Hi"), extra_body=BOTH)
        api.completions.create(model="", prompt="Hi", n=2, extra_body=BOTH)
        for name, value in [("priority", "high"), ("cache_salt", "x" * 257)]:
            with pytest.raises(openai.BadRequestError) as raised:
                api.completions.create(model="", prompt="Hi", extra_body={name: value})
            assert raised.value.param == name
    assert shard.take_received() == [BOTH] * 3


def test_the_command_sends_its_flags_and_a_batch_line_overrides_them(recorded):
    shard, router, _ = recorded
    own = {"priority": 3, "cache_salt": "other"}
    lines = json.dumps({"prompt": "Hi"}) + "\n" + json.dumps({"prompt": "Hi", **own})
    run_demask("generate", "Hi", address=router.address, **BOTH)
    run_demask(
        "generate", input="-", stdin=lines.encode(), concurrency=1, address=router.address, **BOTH
    )
    assert shard.take_received() == [BOTH, BOTH, own]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("priority", 2**31),
        ("priority", 1.5),
        ("priority", True),
        ("cache_salt", [SALT]),
        ("cache_salt", SALT + "\ud800"),
        ("cache_salt", SALT.ljust(MAX_SALT_CHARACTERS + 1, "x")),
    ],
)
def test_a_bad_value_is_refused_by_name_and_no_salt_is_quoted(recorded, name, value):
    _, _, client = recorded
    with pytest.raises(DemaskError, match=f"INVALID_ARGUMENT: {name} ") as raised:
        client.generate([5], **{name: value})
    assert "salt-of" not in raised.value.message


@pytest.mark.parametrize(
    ("last_words", "steps", "experts_touched"),
    [
        ({"token_ids": [40], "stats": pb.Stats(steps=6, preemptions=2, experts_touched=8)}, 8, 7),
        ({"stats": pb.Stats(preemptions=2)}, 2, 4),
    ],
    ids=["after a commit", "before any step"],
)
def test_they_survive_a_failover_and_preemptions_add_up(
    recorded, last_words, steps, experts_touched
):
    shard, router, client = recorded
    shard.last_words = shard_pb2.ShardGenerateResponse(**last_words)
    reply = client.generate([5], **BOTH)
    assert shard.take_received() == [BOTH, BOTH]
    assert (reply.failovers, reply.stats.preemptions) == (1, 3)
    assert (reply.stats.steps, reply.stats.experts_touched) == (steps, experts_touched)
    assert "salt-of" not in router.log


def test_only_able_shards_get_them_even_if_an_older_one_joined_last():
    port = free_port()
    with (
        RecordingShard() as able,
        routing(able.address, f"127.0.0.1:{port}") as (_, client),
        RecordingShard(port, **OLDER) as older,
    ):
        wait_ready(client, 2)
        info = client.model_info()
        assert (info.has_priority, info.has_cache_salt) == (True, True)
        for name, value in BOTH.items():
            shards = {client.generate([5], **{name: value}).shard for _ in range(12)}
            assert shards == {able.address}
            with pytest.raises(DemaskError, match=f"INVALID_ARGUMENT: {name} is not supported"):
                client.generate([5], shard=older.address, **{name: value})

        able.stop()
        wait_ready(client, 1)
        info = client.model_info()
        assert (info.has_priority, info.has_cache_salt) == (False, False)
        for name, value in BOTH.items():
            with pytest.raises(DemaskError, match=f"INVALID_ARGUMENT: {name} is not supported"):
                client.generate([5], **{name: value})
        assert not older.requests
        assert client.generate([5], priority=0, cache_salt="").shard == older.address


def test_a_failover_does_not_fall_back_on_a_shard_that_would_ignore_them():
    with (
        RecordingShard() as able,
        RecordingShard(**OLDER) as older,
        routing(able.address, older.address) as (_, client),
    ):
        wait_ready(client, 2)
        able.last_words = shard_pb2.ShardGenerateResponse(token_ids=[40])
        reply = client.generate([5], **BOTH)
    assert (reply.shard, reply.failovers, older.requests) == (able.address, 1, [])


def test_an_older_shard_without_a_prefix_cache_honours_any_salt():
    with (
        RecordingShard(has_prefix_cache=False, **OLDER) as shard,
        routing(shard.address) as (_, client),
    ):
        assert client.model_info().has_cache_salt
        assert client.generate([5], cache_salt=SALT).shard == shard.address


@pytest.mark.parametrize(
    ("flags", "honours_salt"),
    [
        ({}, False),
        ({"prefix_cache": False}, True),
        ({"engine_option": ("disable_radix_cache=true",)}, True),
        ({"prefix_cache": False, "engine_option": ("disable_radix_cache=false",)}, False),
    ],
)
def test_sglang_honours_no_priority_and_a_salt_only_without_its_cache(
    tmp_path, flags, honours_salt
):
    checkpoint, model = SglangCheckpoint(None), demo_description()
    model.mask_id = checkpoint.family.mask.published_id
    restrict(model, checkpoint)
    engine_arguments(checkpoint, model, ShardOptions(trust_remote_code=True, **flags), tmp_path)
    assert not model.has_priority
    assert (model.has_cache_salt, model.has_prefix_cache) == (honours_salt, not honours_salt)


def test_a_real_shard_gives_the_same_answer_with_them_and_no_log_holds_the_salt():
    chat = user("Sort 5, 3, 9, 1")
    with Stack(router_flags={"log_level": "debug"}, log_level="debug") as stack:
        longest_salt = SALT.ljust(MAX_SALT_CHARACTERS, "é")
        reply = stack.client.generate(chat, priority=-(2**31), cache_salt=longest_salt)
        assert (reply.text, reply.stats.preemptions) == ("1, 3, 5, 9", 0)
        wait_until(lambda: reply.request_id in stack.router.log)
        wait_until(lambda: reply.request_id in stack.shard.log)
        assert "salt-of" not in stack.router.log + stack.shard.log
