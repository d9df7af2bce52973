"""`demask status`."""

import json

import pytest

from demask import Client
from demask_common.release import RELEASE
from tests.support.servers import Server, free_port, run_demask, user, wait_until

KEY = {"DEMASK_API_KEY": "sk-1"}


@pytest.fixture(scope="module")
def router(demo):
    """Nothing listens at its second shard's address."""
    shards = (demo.shard.address, f"127.0.0.1:{free_port()}")
    with Server("router", KEY, shard=shards) as router:
        wait_until(lambda: "is ready" in router.log)
        yield router


def test_json_has_the_models_and_each_shards_load(router, demo):
    with Client(router.address, api_key="sk-1") as client:
        events = client.stream(user("Hi"), max_tokens=1024, ignore_eos=True, rule="fixed")
        next(events)
        with demo.shard.engine_frozen():
            wait_until(lambda: any(shard.running for shard in client.status().shards))
            result = run_demask("status", "--json", address=router.address, environment=KEY)
            report = json.loads(result.stdout)
        events.close()
    assert (report["router"]["in_flight"], report["router"]["release"]) == (1, RELEASE)
    assert [(model["name"], model["dtype"]) for model in report["models"]] == [
        ("demask-demo", "float32")
    ]
    shards = {shard["state"]: shard for shard in report["shards"]}
    ready = shards["ready"]
    assert (ready["address"], ready["running"], ready["release"]) == (
        demo.shard.address,
        1,
        RELEASE,
    )
    assert 0 < ready["kv_use"] < 1
    assert shards["unavailable"]["problem"]


def test_the_table_has_a_row_for_each_model_and_shard(router, demo):
    text = run_demask("status", address=router.address, environment=KEY).stdout.decode()
    rows = {line.split()[0]: line.split() for line in text.splitlines() if line}
    assert "1 of 2 shards ready" in text and "is unavailable: " in text
    assert rows["demask-demo"][1:3] == ["llada2", "float32"]
    assert rows[demo.shard.address][1:3] == ["demask-demo", "ready"]


def test_it_tells_which_shards_of_a_model_pack_their_weights(demo):
    with (
        Server("shard", dtype="bfloat16", pack_weights=True) as packing,
        Server("router", shard=(demo.shard.address, packing.address)) as router,
    ):
        wait_until(lambda: router.log.count("is ready") == 2)
        text = run_demask("status", address=router.address).stdout.decode()
        report = json.loads(run_demask("status", "--json", address=router.address).stdout)
    rows = {line.split()[0]: line.split() for line in text.splitlines() if line}
    column = rows["Shard"].index("Packed")
    assert (rows[packing.address][column], rows[demo.shard.address][column]) == ("yes", "no")
    packs = {shard["address"]: shard["packs_weights"] for shard in report["shards"]}
    assert packs == {packing.address: True, demo.shard.address: False}


def test_it_needs_the_key_and_a_router(router, demo):
    for address, cause in [
        (router.address, b"key is missing"),
        (demo.shard.address, b"not a shard"),
    ]:
        result = run_demask("status", address=address)
        assert (result.returncode, result.stdout) == (1, b"")
        assert cause in result.stderr
