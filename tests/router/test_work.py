"""The estimate of a request's work, against counts of the positions that its steps forward."""

from dataclasses import asdict

import pytest
from hypothesis import given
from hypothesis import strategies as st

from demask.v1 import inference_pb2 as pb
from demask_common.settings import Settings
from demask_common.work import POSITIONS_PER_UNIT, outstanding_work

LOOPS = ("block_diffusion", "full_attention", "jacobi")


def work(loop="block_diffusion", prompt_tokens=256, max_tokens=256, committed=0, **settings):
    return outstanding_work(
        loop,
        Settings(**settings),
        prompt_tokens=prompt_tokens,
        max_tokens=max_tokens,
        committed=committed,
    )


def test_a_usual_request_counts_about_its_tokens_and_an_eighth_of_its_unread_prompt():
    assert work() == pytest.approx(256 + 256 / 8, rel=0.125)
    assert work(committed=128) == pytest.approx(128, rel=0.125)
    assert work(rule="fixed", steps=8) == work()


def test_one_token_of_a_long_slow_block_counts_as_the_whole_block():
    slow = {"rule": "fixed", "steps": 1024, "block_length": 1024, "max_tokens": 1}
    assert work(prompt_tokens=1, **slow) == 1023 * 1024 // POSITIONS_PER_UNIT
    # The prompt fills all but 4 positions of the block, so 4 steps are enough.
    assert work(prompt_tokens=1020, **slow) == (1020 + 4 * 1024) // POSITIONS_PER_UNIT


def test_settings_that_take_more_steps_count_more():
    assert work(threshold=1) == work(rule="fixed", steps=32) > 3 * work()
    assert work(rule="joint", temperature=1, max_post_edit_steps=1024) > 100 * work(rule="joint")


@pytest.mark.parametrize(
    ("settings", "positions"),
    [
        ({"cache": "none"}, 16 * 164),
        ({"cache": "prefix"}, 2 * 164 + 7 * 64 + 7 * 32),
        ({"cache": "dual"}, 2 * 164 + 14 * 32),
        ({"cache": "dual", "prefix_look": 10, "after_look": 6}, 2 * 164 + 14 * 48),
        ({"cache": "dual", "warmup_steps": 4}, 6 * 164 + 10 * 32),
        ({"cache": "dual", "warmup_steps": 999}, 16 * 164),
        ({"cache": "dual", "prefix_look": 2**31 - 1}, 16 * 164),
    ],
)
def test_a_full_attention_step_counts_its_canvas_or_its_window(settings, positions):
    # The canvas has 164 positions, and each of its two blocks takes 8 steps.
    estimate = work("full_attention", prompt_tokens=100, max_tokens=64, **settings)
    assert estimate == positions // POSITIONS_PER_UNIT


def test_a_jacobi_step_counts_a_block():
    assert work("jacobi", block_length=8) == 256 + 256 // 8
    assert work("jacobi", block_length=64, committed=1) == 255 * 8


@given(
    loop=st.sampled_from(LOOPS),
    settings=st.builds(
        Settings,
        rule=st.sampled_from(["fixed", "threshold"]),
        block_length=st.integers(1, 1024),
        steps=st.integers(1, 1024),
        cache=st.sampled_from(["none", "prefix", "dual"]),
        warmup_steps=st.integers(0, 40),
    ),
    prompt_tokens=st.integers(1, 3000),
    max_tokens=st.integers(1, 3000),
)
def test_router_and_shard_agree_and_work_falls_to_zero_block_by_block(
    loop, settings, prompt_tokens, max_tokens
):
    message = pb.Decoding(**asdict(settings))
    estimates = []
    for committed in [*range(0, max_tokens, settings.block_length), max_tokens]:
        sizes = {"prompt_tokens": prompt_tokens, "max_tokens": max_tokens, "committed": committed}
        estimates.append(outstanding_work(loop, settings, **sizes))
        assert outstanding_work(loop, message, **sizes) == estimates[-1]
    assert estimates == sorted(estimates, reverse=True)
    assert estimates[-2] > estimates[-1] == 0
