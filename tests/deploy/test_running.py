"""The rendered pods as local processes, from what the Dockerfiles install."""

import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import grpc
import openai
import pytest

from demask import Client, DemaskError, Tls
from demask.channels import open_channel
from demask.v1 import shard_pb2, shard_pb2_grpc
from tests.deploy.cluster import Cluster
from tests.deploy.manifests import DNS_CACHE_SECONDS, overlay
from tests.support.certificates import issue
from tests.support.servers import user, wait_until

QUESTION, ANSWER = user("Sort these numbers: 42, 7, 93, 15"), "7, 15, 42, 93"
TIME_SCALE = 1 / 3  # of the DNS cache and the shards' pause; the routers' look-ups keep their pace


def http_client(url, key="none", verify=True):
    transport = openai.DefaultHttpxClient(verify=verify, trust_env=False)
    return openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, http_client=transport)


def ask_grpc(client):
    """A slow rule, so that streams are under way whenever a pod stops."""
    events = client.stream(QUESTION, rule="fixed", steps=32, max_tokens=32, timeout=120)
    return "".join(event.text for event in events)


def ask_http(client):
    model = client.models.list().data[0].id
    return client.chat.completions.create(model=model, messages=QUESTION).choices[0].message.content


@contextmanager
def load(cluster):
    """Callers that keep their connections and never retry. Each answer must be right.

    Yields a wait that they cut short by failing.
    """
    done = threading.Event()

    def call(ask, client):
        while not done.is_set():
            assert ask(client) == ANSWER

    def until(condition):
        wait_until(lambda: any(caller.done() for caller in callers) or condition(), seconds=120)

    with (
        Client(cluster.service["grpc"]) as client,
        http_client(f"http://{cluster.service['http']}") as http,
        ThreadPoolExecutor(4) as pool,
    ):
        callers = [
            pool.submit(call, *caller) for caller in [(ask_grpc, client)] * 3 + [(ask_http, http)]
        ]
        try:
            yield until
        finally:
            done.set()
            for caller in callers:
                caller.result()


@pytest.fixture
def cluster(images, tmp_path):
    with Cluster(overlay("cpu-demo"), images, tmp_path) as cluster:
        yield cluster


def test_pods_come_up_and_shards_come_and_go_under_load(cluster):
    router = cluster.start("router")
    wait_until(lambda: router.passes("startup"))
    # The router waits for shards, and is not restarted.
    assert router.passes("liveness") and not router.passes("readiness")
    first = cluster.start("shard")
    cluster.publish(first)
    cluster.expose(router)
    with Client(cluster.service["grpc"]) as client:
        assert client.generate(QUESTION).text == ANSWER

    with load(cluster) as until:
        second = cluster.start("shard")
        cluster.publish(first, second)  # while it loads, and must get no request
        second.wait_ready()
        until(lambda: second.answered() >= 3 and first.metric("running"))
        # It is still in DNS, as it is in a cluster. The next test has the pause.
        assert first.terminate(pause_scale=0) == 0
        for records in [(first.ip, second.ip), (second.ip,)]:
            cluster.dns.set("demask-shards", *records)
            before = second.answered()
            until(lambda before=before: second.answered() >= before + 8)
    assert router.metric("ready_shards") == 1 and router.passes("readiness")


@pytest.fixture
def handover(cluster):
    """The worst moment of an update or a node drain, on a clock that runs faster.

    The first shard's replacement got its address and became ready just now, right after DNS was
    cached. Kubernetes stops the last old shard at once.
    """
    old, new = cluster.start("shard"), cluster.start("shard")
    cluster.publish(old)
    # This router does not wait for a shard, so any moment without one fails a request.
    cluster.expose(cluster.start("router", DEMASK_SHARD_WAIT="0"))
    new.wait_ready()
    cluster.publish(old, new, cached_for=DNS_CACHE_SECONDS * TIME_SCALE)
    return old, new


def test_routers_know_the_new_shard_before_the_last_old_one_stops(cluster, handover):
    old, new = handover
    with load(cluster) as until, ThreadPoolExecutor(1) as kubelet:
        stopped = kubelet.submit(old.terminate, pause_scale=TIME_SCALE)
        # The routers are being updated too, and a new one starts from the cached answer.
        cluster.expose(cluster.start("router", DEMASK_SHARD_WAIT="0"))
        until(new.answered)
        assert old.passes("readiness")
        assert stopped.result() == 0
        before = new.answered()
        until(lambda: new.answered() >= before + 8)
    for router in cluster.routers:
        assert router.metric("ready_shards") == 1 and router.passes("readiness")


def test_without_the_pause_cached_dns_leaves_routers_with_no_shard(cluster, handover):
    old, _ = handover
    assert old.terminate(pause_scale=0) == 0
    with Client(cluster.service["grpc"]) as client, pytest.raises(DemaskError) as refusal:
        ask_grpc(client)
    assert refusal.value.code == grpc.StatusCode.UNAVAILABLE


def test_connected_callers_move_to_a_new_router_before_the_old_one_stops(cluster):
    shard, old, new = cluster.start("shard"), cluster.start("router"), cluster.start("router")
    cluster.publish(shard)
    cluster.expose(old)
    with load(cluster) as until, ThreadPoolExecutor(1) as kubelet:
        until(lambda: old.answered() >= 8)
        cluster.expose(new)
        cluster.routers.remove(old)
        stopped = kubelet.submit(old.terminate)
        until(new.answered)
        # This shows that the age of the connection moved them, and not the shutdown.
        assert old.passes("readiness")
        assert stopped.result() == 0
        before = new.answered()
        until(lambda: new.answered() >= before + 8)


def test_tls_overlay_passes_plain_probes_and_admits_only_those_with_credentials(images, tmp_path):
    public, internal = (
        issue(tmp_path, "public", "demask"),
        issue(tmp_path, "internal", "demask-shards"),
    )
    secrets = {"demask-api-keys": {"keys": "first\nsecond\n"}}
    for name, issued in [("demask-tls", public), ("demask-internal-tls", internal)]:
        files = {"tls.crt": issued.cert, "tls.key": issued.key} | (
            {"ca.crt": issued.ca} if issued is internal else {}
        )
        secrets[name] = {file: Path(path).read_text() for file, path in files.items()}

    with Cluster(overlay("tls"), images, tmp_path, secrets) as cluster:
        shard, router = cluster.start("shard"), cluster.start("router")
        cluster.publish(shard)
        cluster.expose(router)

        tls, address = Tls(public.ca, server_name="demask"), cluster.service["grpc"]
        with Client(address, tls=tls, api_key="second") as client:
            assert ask_grpc(client) == ANSWER
        for options, code in [
            ({"tls": tls}, "UNAUTHENTICATED"),
            ({"api_key": "second"}, "UNAVAILABLE"),
        ]:
            with Client(address, **options) as client, pytest.raises(DemaskError) as refusal:
                ask_grpc(client)
            assert refusal.value.code.name == code

        trust, url = (
            ssl.create_default_context(cafile=public.ca),
            f"https://{cluster.service['http']}",
        )
        trust.check_hostname = False  # the address stands in for the Service's name
        with http_client(url, "first", trust) as client:
            assert ask_http(client) == ANSWER
        with http_client(url, "wrong", trust) as client, pytest.raises(openai.AuthenticationError):
            ask_http(client)

        def describe(*identity):
            with open_channel(
                shard.address("grpc"), Tls(internal.ca, *identity, "demask-shards")
            ) as channel:
                return shard_pb2_grpc.ShardStub(channel).Describe(
                    shard_pb2.DescribeRequest(), timeout=30
                )

        assert describe(internal.cert, internal.key).model.name
        with pytest.raises(grpc.RpcError):
            describe(None, None)
