"""What callers of the families with loops and rules of their own may ask for."""

import asyncio
from contextlib import ExitStack

import pytest

from demask import AsyncClient, DemaskError, Hole
from demask_launcher.load import Workload, measure
from tests.support.checkpoints import MASK, random_prompt, reference_flags
from tests.support.servers import Stack
from tests.support.traces import OWN_FAMILIES, assert_traces_hold, load_traces

# Each family needs servers of its own. tests/engine/test_own_loops.py is the quick check.
pytestmark = pytest.mark.slow

PROMPT = random_prompt(9)
CONTEXT = 200


@pytest.fixture(scope="module")
def stack_of():
    stacks = {}
    with ExitStack() as running:

        def start_once(family):
            if family not in stacks:
                stack = Stack(**reference_flags(family, context_length=CONTEXT))
                stacks[family] = running.enter_context(stack)
            return stacks[family]

        yield start_once


@pytest.mark.parametrize("family", OWN_FAMILIES)
def test_traces_come_back_token_for_token(stack_of, family):
    assert_traces_hold(stack_of(family), load_traces(family))


@pytest.mark.parametrize(
    ("family", "options", "field", "message"),
    [
        ("nemotron", {"loop": "canvas"}, "loop", "must be seeded or speculative or jacobi"),
        ("nemotron", {"loop": "jacobi", "threshold": 0.5}, "threshold", "to the jacobi loop"),
        ("nemotron", {"draft_adapter": False}, "draft_adapter", "to the seeded loop"),
        ("nemotron", {"rule": "soft"}, "rule", "in the seeded loop"),
        ("nemotron", {"max_tokens": 161}, "max_tokens", "from 1 to 160.*whole blocks"),
        (
            "nemotron",
            {"block_length": 192},
            "prompt",
            "whole block of block_length 192.*leaves 191",
        ),
        ("dream", {"loop": "seeded"}, "loop", "must be full_attention"),
        ("dream", {"threshold": 0.5}, "threshold", "does not apply to rule 'scheduled'"),
        ("dream", {"rank_by": "origin"}, "rank_by", "entropy"),
        ("fast_dllm", {"rule": "fixed"}, "rule", "must be one of threshold in"),
        ("llada2_2", {"block_length": 8}, "block_length", "fixed at 32 for llada2_2 models"),
        ("gemma", {"block_length": 8}, "block_length", "fixed at 16"),
        ("gemma", {"threshold": 0.5}, "threshold", "canvas loop"),
        ("gemma", {"t_min": 0.9}, "t_max", "must be above t_min"),
    ],
)
def test_a_setting_that_does_not_fit_is_refused_by_name(stack_of, family, options, field, message):
    with pytest.raises(DemaskError, match=f"INVALID_ARGUMENT: .*{message}") as raised:
        stack_of(family).client.generate(PROMPT, **options)
    assert raised.value.field == field


@pytest.mark.parametrize(
    ("family", "token_id", "meaning"), [("llada2_2", 508, "an edit"), ("gemma", 510, "an image")]
)
def test_a_prompt_holds_no_id_that_is_not_text(stack_of, family, token_id, meaning):
    with pytest.raises(DemaskError, match=f"prompt holds {token_id}, which stands for {meaning}"):
        stack_of(family).client.generate([*PROMPT, token_id])


@pytest.mark.parametrize(("loop", "room"), [("seeded", 32), ("speculative", 40), ("jacobi", 40)])
def test_by_default_an_answer_takes_the_room_that_its_loop_can_use(stack_of, loop, room):
    prompt = random_prompt(CONTEXT - 40)
    reply = stack_of("nemotron").client.generate(prompt, loop=loop, ignore_eos=True)
    assert len(reply.token_ids) == room


def test_self_speculation_drafts_in_one_forward_unless_a_threshold_is_given(stack_of):
    client = stack_of("nemotron").client
    options = {"loop": "speculative", "max_tokens": 8, "block_length": 8, "ignore_eos": True}
    usual, careful = (
        client.generate(PROMPT, **options),
        client.generate(PROMPT, threshold=1, **options),
    )
    assert usual.stats.forwards == 1 + 2 * usual.stats.steps
    assert careful.stats.forwards > 1 + 2 * careful.stats.steps


@pytest.mark.parametrize("family", ["llada2_2", "gemma"])
def test_the_load_generator_sends_no_reserved_id(stack_of, family):
    async def run():
        workload = Workload(requests=8, prompt_tokens=150, max_tokens=1, runs=1, warmup_runs=0)
        settings = (
            {"max_denoising_steps": 1} if family == "gemma" else {"rule": "fixed", "steps": 1}
        )
        async with AsyncClient(stack_of(family).address) as client:
            return await measure(client, workload, settings, seed="0")

    assert asyncio.run(run())["tokens_per_step"] == 1


def test_gemma_at_temperature_0_samples_with_seed_0_unless_one_is_given(stack_of):
    def answer(**options):
        client = stack_of("gemma").client
        return client.generate(
            PROMPT, max_tokens=16, max_denoising_steps=4, ignore_eos=True, **options
        ).token_ids

    assert (
        answer(temperature=0) == answer(seed=0) != answer(seed=1) == answer(temperature=0, seed=1)
    )
    cut = {"entropy_bound": 100, "t_max": 5, "top_k": 1}
    assert (
        answer(temperature=0, **cut)
        == answer(seed=0, **cut)
        != answer(seed=0, **cut | {"top_k": 0})
    )


@pytest.mark.parametrize(
    ("family", "options"),
    [("dream", {}), ("fast_dllm", {"block_length": 4}), ("llada2_2", {"rule": "threshold"})],
)
def test_holes_are_filled(stack_of, family, options):
    parts = [PROMPT, Hole(5), random_prompt(10), Hole(3), [4]]
    fills = stack_of(family).client.infill(parts, ignore_eos=True, **options).fills
    assert [len(fill.token_ids) for fill in fills] == [5, 3]
    assert all(MASK not in fill.token_ids for fill in fills)


@pytest.mark.parametrize(
    ("family", "parts", "message"),
    [
        ("dream", [Hole(2), PROMPT], "at least 1 token before the first hole"),
        ("llada2_2", [PROMPT, Hole(2)], "rule indel moves tokens"),
        ("nemotron", [PROMPT, Hole(2)], "not supported by the seeded loop"),
        ("gemma", [PROMPT, Hole(2)], "not supported by the canvas loop"),
    ],
)
def test_holes_that_cannot_be_filled_are_refused(stack_of, family, parts, message):
    with pytest.raises(DemaskError, match=message):
        stack_of(family).client.infill(parts)
