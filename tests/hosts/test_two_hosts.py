"""A shard whose second node is in another network namespace."""

from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.hosts.conftest import FIRST_IP
from tests.support.checkpoints import DATA, random_prompt, reference_flags
from tests.support.engines import fingerprint_of
from tests.support.nodes import TwoNodes
from tests.support.servers import Server, all_gone, frozen, wait_until
from tests.support.traces import FAMILIES, OWN_FAMILIES, assert_matches, load_traces, options_of

SPLITS = [(family, 2, 1) for family in FAMILIES + OWN_FAMILIES] + [("llada2", 4, 2)]
LONG = {"max_tokens": 240, "ignore_eos": True, "rule": "fixed", "steps": 8, "block_length": 8}


@pytest.mark.parametrize(("family", "tp", "ep"), SPLITS)
def test_traces_hold(second_host, family, tp, ep):
    cases = load_traces(family)
    with TwoNodes(FIRST_IP, second_host.python, **reference_flags(family, tp=tp, ep=ep)) as nodes:
        assert len(nodes.first.descendants()) == len(nodes.second.descendants()) == tp // 2
        control_ids = {"mask_id": None, "stop_id": ()} if family == "gemma" else {}
        assert nodes.first.fingerprint() == fingerprint_of(DATA / family, **control_ids)
        replies = nodes.generate_all([(case["prompt"], options_of(case)) for case in cases])
    for case, reply in zip(cases, replies, strict=True):
        assert_matches(reply, case)


@pytest.fixture(scope="module")
def spare():
    with Server("shard", step_timeout=600, **reference_flags("llada2")) as shard:
        yield shard


@pytest.mark.parametrize("fault", ["first dies", "second dies", "link is cut"])
def test_a_lost_host_ends_the_group_and_every_stream_moves(second_host, spare, fault):
    flags = reference_flags("llada2", node_timeout=3)
    prompts = [random_prompt(length) for length in (5, 11, 20, 33)]
    with TwoNodes(FIRST_IP, second_host.python, [spare], **flags) as nodes:
        expected = [nodes.client.generate(each, shard=spare.address, **LONG) for each in prompts]
        processes = nodes.first.descendants() + nodes.second.descendants()
        with frozen(psutil.Process(spare.process.pid)):  # So every stream begins on the two nodes.
            wait_until(lambda: not nodes.client.shards()[1].ready)
            streams = [nodes.client.stream(each, **LONG) for each in prompts]
            with ThreadPoolExecutor(len(streams)) as threads:
                firsts = list(threads.map(next, streams))
            if fault == "link is cut":
                second_host.cut_link()
            else:
                (nodes.first if fault == "first dies" else nodes.second).process.kill()

        for first, stream, reply in zip(firsts, streams, expected, strict=True):
            events = [first, *stream]
            assert [each for event in events for each in event.token_ids] == reply.token_ids
            assert (events[-1].failovers, events[-1].shard) == (1, spare.address)
        assert nodes.first.process.wait(30) != 0 and nodes.second.process.wait(30) != 0
        wait_until(lambda: all_gone(processes))
        if fault == "link is cut":
            assert "node 1 has been silent" in nodes.first.log
            assert "node 0 has been silent" in nodes.second.log
