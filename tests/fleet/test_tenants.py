"""Keys with names and limits."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import openai
import pytest

from demask import Client, DemaskError
from tests.support.servers import Server, generate_all, run_demask, user, wait_until

SORT, SORTED = user("Sort 5, 3, 9, 1"), "1, 3, 5, 9"
LIMITS = {
    "narrow": "max_in_flight = 2",
    "frugal": "tokens_per_minute = 5",
    "patient": "min_priority = 5",
    "private": "private_cache = true",
    "secretive": "private_cache = true",
    "free": "",
    "counted": "",
}


def tenant_file(limits):
    return "".join(f'[{name}]\nkeys = ["sk-{name}"]\n{limit}\n' for name, limit in limits.items())


@pytest.fixture(scope="module")
def fleet(demo, tmp_path_factory):
    """It has a client for each tenant, and `plain` for a key of an ordinary key file."""
    folder = tmp_path_factory.mktemp("tenants")
    (folder / "tenants.toml").write_text(tenant_file(LIMITS))
    (folder / "keys").write_text("sk-plain\n")
    files = {"tenant_file": folder / "tenants.toml", "api_key_file": folder / "keys"}
    flags = {"http_port": 0, "metrics_port": 0, "log_format": "json", "max_requests": 8}
    with (
        Server("router", shard=demo.shard.address, **files, **flags) as router,
        ExitStack() as held,
    ):
        clients = {
            name: held.enter_context(Client(router.address, api_key=f"sk-{name}"))
            for name in [*LIMITS, "plain"]
        }
        yield SimpleNamespace(router=router, file=files["tenant_file"], **clients)
        assert not any(f"sk-{name}" in router.log for name in clients)


def refusal(call, *arguments, **options):
    with pytest.raises(DemaskError) as raised:
        call(*arguments, **options)
    return raised.value


def test_one_key_at_its_limit_takes_nothing_from_another(fleet, demo):
    """The flood is five times what the router holds, and none of it may take a place."""
    with ThreadPoolExecutor(8) as threads:
        with demo.shard.engine_frozen():
            held = [threads.submit(fleet.narrow.generate, SORT) for _ in range(2)]
            wait_until(lambda: fleet.free.status().in_flight == 2)
            flood = generate_all(fleet.router.address, [(SORT, {})] * 40, api_key="sk-narrow")
            others = [threads.submit(fleet.free.generate, SORT) for _ in range(6)]
            wait_until(lambda: fleet.free.status().in_flight == 8)
            assert fleet.router.metrics()["demask_router_tenant_in_flight narrow"] == 2
        assert [each.result().text for each in held + others] == [SORTED] * 8
    assert {(each.reason, each.retry_after) for each in flood} == {("RATE_LIMIT_EXCEEDED", 1)}
    assert fleet.narrow.generate(SORT).text == SORTED


def test_a_batch_waits_out_its_tenants_limit(fleet):
    lines = b"Sort 5, 3, 9, 1\n" * 12
    result = run_demask(
        "generate", input="-", address=fleet.router.address, api_key="sk-narrow", stdin=lines
    )
    assert [json.loads(line)["text"] for line in result.stdout.splitlines()] == [SORTED] * 12


def test_a_call_that_could_never_fit_is_not_told_to_retry(fleet):
    error = refusal(fleet.narrow.generate_group, SORT, 3)
    assert (error.reason, error.retry_after) == ("INVALID_VALUE", None)
    assert "max_in_flight is 2" in error.message


def test_a_key_without_tokens_is_told_when_to_retry_and_others_go_on(fleet):
    usage = fleet.frugal.generate(SORT).usage  # It overdraws, and is not cut short.
    owed = usage.prompt_tokens + usage.completion_tokens + 1 - 5
    for error in (refusal(fleet.frugal.generate, SORT), refusal(fleet.frugal.score, SORT, "1")):
        assert error.reason == "RATE_LIMIT_EXCEEDED"
        assert 0 < error.retry_after <= owed * 60 / 5

    client = openai.OpenAI(base_url=fleet.router.http_url, api_key="sk-frugal", max_retries=0)
    with pytest.raises(openai.RateLimitError) as raised:
        client.chat.completions.create(model="demask-demo", messages=SORT)
    assert raised.value.code == "rate_limit_exceeded"
    assert 1 < int(raised.value.response.headers["Retry-After"]) <= error.retry_after + 1
    assert fleet.free.generate(SORT).text == SORTED
    assert fleet.router.metrics()["demask_router_tenant_requests_total rate_limited frugal"] == 3


def test_a_key_cannot_be_more_urgent_than_its_limit(fleet):
    error = refusal(fleet.patient.generate, SORT, priority=4)
    assert (error.field, "at least 5" in error.message) == ("priority", True)
    assert fleet.patient.generate(SORT, priority=6).text == SORTED


def test_a_private_cache_is_neither_read_nor_filled_by_others(fleet):
    def cached(client, **options):
        return client.generate([77] * 100, max_tokens=1, **options).usage.cached_tokens

    assert [cached(fleet.private), cached(fleet.private)] == [0, 96]
    assert [cached(fleet.free), cached(fleet.plain), cached(fleet.secretive)] == [0, 96, 0]
    assert cached(fleet.private, cache_salt="a project") == 0


def test_usage_is_in_the_log_and_the_metrics_under_the_keys_name(fleet):
    reply, plain = fleet.counted.generate(SORT), fleet.plain.generate(SORT)
    wait_until(lambda: plain.request_id in fleet.router.log)
    entries = {
        each.get("request_id"): each for each in map(json.loads, fleet.router.log.splitlines())
    }
    assert entries[plain.request_id]["tenant"] == "unnamed"
    entry = entries[reply.request_id]
    assert (entry["tenant"], entry["tokens"]) == ("counted", reply.usage.completion_tokens)
    metrics = fleet.router.metrics()
    assert metrics["demask_router_tenant_tokens_total prompt counted"] == reply.usage.prompt_tokens
    assert metrics["demask_router_tenant_requests_total ok counted"] == 1


def test_a_changed_file_adds_a_tenant_and_forgives_no_debt(fleet):
    def wait_for_file(limits):
        reloads = fleet.router.log.count("reloaded")
        fleet.file.write_text(tenant_file(LIMITS | limits))
        wait_until(lambda: fleet.router.log.count("reloaded") > reloads)

    with Client(fleet.router.address, api_key="sk-late") as late:
        assert refusal(late.generate, SORT).reason == "INVALID_API_KEY"
        wait_for_file({"late": "tokens_per_minute = 1"})
        assert late.generate(SORT).text == SORTED
        wait_for_file({"late": "tokens_per_minute = 2"})
        assert refusal(late.generate, SORT).reason == "RATE_LIMIT_EXCEEDED"
