"""A shard on two nodes, over loopback. tests/hosts puts a network between them."""

import pickle
import signal
import socket

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from demask import Admin, DemaskError
from demask_common.errors import StartupError
from demask_shard.server.link import Install, Sleep, Wake, frame
from demask_shard.server.options import NodeOptions, ShardOptions
from demask_shard.server.orders import decode_order, encode_order
from demask_shard.step.controls import Adjustments, Controls, CutOffs, Measure
from demask_shard.step.rows import HeadInputs, greedy_rows
from tests.support.checkpoints import DATA, random_prompt, reference_flags
from tests.support.nodes import DIST_KEY, TwoNodes
from tests.support.servers import Server, all_gone, free_port, wait_until
from tests.support.traces import assert_matches, load_traces, options_of
from tests.support.updates import KEY, trained_copy

integers = arrays(np.int32, st.integers(0, 5))
floats = arrays(np.float32, st.integers(0, 5))
controls = st.builds(
    Controls,
    st.builds(slice, st.integers(0, 2), st.integers(2, 4)),
    st.none() | st.builds(CutOffs, st.integers(1, 9), st.floats(0, 1), st.floats(0, 1)),
    st.none() | st.builds(Adjustments, integers, floats, floats, floats),
    st.booleans(),
    st.sampled_from(Measure),
)
waves = st.builds(
    HeadInputs,
    arrays(np.int32, 4).map(greedy_rows),
    st.dictionaries(st.integers(0, 3), integers),
    st.lists(controls, max_size=2),
)


@given(st.lists(waves, max_size=2))
def test_a_steps_rows_reach_the_other_ranks_unchanged(sent):
    np.testing.assert_equal(decode_order(encode_order(sent)), sent)


def test_chores_reach_the_other_ranks_unchanged():
    for chore in (Install(DATA), Sleep(), Wake()):
        assert decode_order(encode_order(chore)) == chore


@pytest.mark.parametrize(
    ("nodes", "complaint"),
    [
        ({"node_rank": 1}, "must be below --nnodes 1"),
        ({"dist_init_addr": "a:1"}, "needs --nnodes"),
        ({"nnodes": 2}, "needs --dist-init-addr"),
        ({"nnodes": 2, "dist_init_addr": "tcp://a:1"}, "needs --dist-init-addr"),
        ({"nnodes": 3, "dist_init_addr": "a:1"}, "must divide --tp 4"),
    ],
)
def test_flags_that_cannot_form_a_group_are_refused(nodes, complaint):
    with pytest.raises(StartupError, match=complaint):
        NodeOptions(**nodes).check(ShardOptions(tp=4))


@pytest.mark.slow
def test_two_nodes_serve_sleep_and_drain_as_one():
    cases = load_traces("llada2")[:3]
    with TwoNodes(environment={"DEMASK_ADMIN_KEY": KEY}, **reference_flags("llada2")) as nodes:
        with Admin(nodes.router.address, api_key=KEY) as admin:
            with pytest.raises(DemaskError, match="over several hosts cannot update"):
                admin.update_weights(DATA / "llada2")
            admin.sleep()
            admin.wake()
        for case in cases:
            assert_matches(nodes.client.generate(case["prompt"], **options_of(case)), case)

        processes = nodes.first.descendants() + nodes.second.descendants()
        options = {"max_tokens": 96, "ignore_eos": True, "rule": "fixed", "steps": 16}
        stream = nodes.client.stream(random_prompt(5), **options)
        next(stream)
        nodes.second.process.send_signal(signal.SIGTERM)
        wait_until(lambda: not nodes.client.shards()[0].ready)
        assert list(stream)[-1].usage.completion_tokens == 96
        assert nodes.first.process.wait(60) == nodes.second.process.wait(60) == 0
        wait_until(lambda: all_gone(processes))


@pytest.mark.slow
def test_only_the_shards_own_nodes_are_admitted(tmp_path):
    port = free_port()
    flags = reference_flags("sdar", tp=2, nnodes=2, dist_init_addr=f"127.0.0.1:{port}")
    with Server("shard", DIST_KEY, **flags) as first:
        wait_until(lambda: "waiting for 1 more node" in first.log)
        for data in (b"GET / HTTP/1.1\r\n\r\n", frame(pickle.dumps({"rank": 1})), frame(b"")):
            with socket.create_connection(("127.0.0.1", port)) as stranger:
                stranger.sendall(data)
        for environment, changes, complaint in [
            ({}, {}, "its DEMASK_DIST_KEY is not node 0's"),
            (DIST_KEY, {"dtype": "bfloat16"}, "it has --dtype 'bfloat16', and node 0 has 'auto'"),
        ]:
            with Server("shard", environment, node_rank=1, **flags, **changes) as refused:
                assert refused.process.wait(60) == 1 and complaint in refused.log
        wait_until(lambda: first.log.count("was not admitted") == 5)

        other_weights = flags | {"model": str(trained_copy("sdar", tmp_path, seed=1))}
        with Server("shard", DIST_KEY, node_rank=1, **other_weights) as second:
            for node in (first, second):
                assert node.process.wait(120) == 1
                assert "nodes 0 and 1 differ in their weights" in node.log
