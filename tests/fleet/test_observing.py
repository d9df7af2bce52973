"""Metrics, logs and profiles."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from demask import DemaskError
from demask_shard.scheduling.messages import Update
from demask_shard.server.mailbox import Mailbox
from tests.support.servers import Stack, run_demask, user, wait_until


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    flags = {"metrics_port": 0, "log_format": "json", "log_level": "debug"}
    with Stack(1, flags, profile_dir=tmp_path_factory.mktemp("traces"), **flags) as stack:
        yield stack


def test_metrics_count_what_happened(stack):
    reply = stack.client.generate(user("What is 17 + 8 - 5 + 19?"), include_stop=True)
    with pytest.raises(DemaskError):
        stack.client.generate("")
    stack.shard.wait_idle()
    router, shard = stack.router.metrics(), stack.shard.metrics()
    assert (
        router["demask_router_requests_total invalid_argument"]
        == router["demask_router_ready_shards"]
        == 1
    )
    assert shard["demask_shard_step_seconds_count"] == reply.stats.forwards
    assert (
        shard["demask_shard_running"]
        == shard["demask_shard_waiting"]
        == shard["demask_shard_kv_use"]
        == 0
    )
    for role, metrics in (("router", router), ("shard", shard)):
        assert (
            metrics[f"demask_{role}_requests_total ok"]
            == metrics[f"demask_{role}_first_block_seconds_count"]
            == 1
        )
        assert metrics[f"demask_{role}_tokens_total completion"] == len(reply.token_ids)
        assert (
            metrics[f"demask_{role}_tokens_per_step_sum"]
            == len(reply.token_ids) / reply.stats.steps
        )


def test_each_gap_between_blocks_and_each_wait_is_observed(stack):
    before = stack.router.metrics() | stack.shard.metrics()
    events = list(stack.client.stream([7] * 32, max_tokens=96, ignore_eos=True, threshold=0))
    stack.shard.wait_idle()
    wait_until(lambda: events[-1].request_id in stack.router.log)
    after = stack.router.metrics() | stack.shard.metrics()
    added = {name: value - before.get(name, 0) for name, value in after.items()}
    for role in ("router", "shard"):
        assert added[f"demask_{role}_block_gap_seconds_count"] == 2
        waited = added[f"demask_{role}_queue_seconds_sum"]
        assert waited == pytest.approx(events[-1].stats.queue_seconds)
        assert after[f"demask_{role}_preemptions_total"] == 0


def test_both_logs_are_json_and_name_the_request_but_not_its_text(stack):
    reply = stack.client.generate(user("Sort 5, 3, 9, 1 confidential"), stop="confidential")
    with pytest.raises(DemaskError):
        stack.client.generate([{"role": "confidential\nforged", "content": "x"}])
    for server in (stack.router, stack.shard):
        wait_until(lambda server=server: reply.request_id in server.log)
        [entry] = [
            entry
            for entry in map(json.loads, server.log.splitlines())
            if entry.get("request_id") == reply.request_id
        ]
        assert (entry["outcome"], entry["prompt_tokens"]) == ("ok", reply.usage.prompt_tokens)
        assert "confidential" not in server.log


def test_an_operator_can_profile_a_shard(stack):
    with ThreadPoolExecutor() as threads:
        profiling = threads.submit(run_demask, "profile", address=stack.shard.address, seconds=0.5)
        while not profiling.done():
            stack.client.generate(user("Sort 5, 3, 9, 1"))
    trace = json.loads(Path(profiling.result().stdout.decode().strip()).read_text())
    assert any(event.get("name") == "aten::linear" for event in trace["traceEvents"])


def test_profiling_is_off_unless_enabled(demo):
    result = run_demask("profile", address=demo.shard.address)
    assert result.returncode == 1
    assert b"--profile-dir" in result.stderr


def test_unread_drafts_do_not_pile_up():
    mailbox = Mailbox()
    for step in range(1000):
        mailbox.put(Update(0, token_ids=[step] if step % 250 == 0 else [], draft_ids=[step]))
    held = [(update.token_ids, update.draft_ids) for update in mailbox._updates]
    assert held == [([0], []), ([250], []), ([500], []), ([750], []), ([], [999])]
