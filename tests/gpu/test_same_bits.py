"""A request's tokens and log-probabilities depend only on the request.

Random weights are full of near-ties, so one changed bit soon changes a token too.
"""

import asyncio
import math
import random
from dataclasses import asdict, replace

import pytest
import torch

from demask import AsyncClient
from demask_common.settings import Settings
from demask_shard.decoding.rules import RULES
from demask_shard.engine.engine import Engine
from demask_shard.models.loading.checkpoint import Checkpoint
from tests.gpu.shapes import MASK_IDS, SHAPES, require_free_memory, shortened
from tests.support.checkpoints import DATA, MASK
from tests.support.engines import Driver, answers, join_updates, make_engine, request
from tests.support.servers import Stack

pytestmark = pytest.mark.gpu
RANDOM = {"device": "cuda", "dtype": "bfloat16", "load_format": "random"}
SMOLLM2 = {
    "model_type": "llama", "vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536,
    "head_dim": 64, "num_attention_heads": 9, "num_key_value_heads": 3, "partial_rotary_factor": 1,
}  # fmt: skip


def varied_requests(count, longest, settings_of, max_tokens=56, vocabulary=49_000):
    """Prompts of 5 to `longest` tokens.

    Two in five requests sample, and half have blocks off the page grid.
    """
    requests = []
    for number in range(count):
        chance = random.Random(number)
        length = round(5 * (longest / 5) ** (number / (count - 1)))
        settings = {"temperature": [0, 1.0, 0, 0.6, 0][number % 5], "seed": number}
        settings["block_length"] = chance.choice([32, 32, 32, 7, 24, 48])
        prompt = chance.choices(range(vocabulary), k=length)
        requests.append(
            request(prompt, max_tokens, logprobs=True, **settings, **settings_of(number))
        )
    random.Random(0).shuffle(requests)
    return requests


def every_rule(number):
    rule = [*RULES, "fixed", "fixed"][number % 8]
    settings = {"steps": 5, "max_post_edit_steps": 2, "penalty_lambda": number % 3}
    return {"rule": rule} | {
        name: value for name, value in settings.items() if name in RULES[rule].reads
    }


def bits(answer, skip=0):
    return answer.token_ids[skip:], answer.logprobs[skip:]


def assert_same(way, actual, expected):
    differing = [
        index for index, pair in enumerate(zip(actual, expected, strict=True)) if pair[0] != pair[1]
    ]
    print(f"{way}: {len(actual) - len(differing)} of {len(actual)} answers are bit-equal")
    assert not differing, way


def fresh(driver, prefix_cache=False, **limits):
    """Another engine on the same weights, graphs and memory.

    It knows nothing of the last one's pages.
    """
    engine = driver.engine
    limits = replace(engine.limits, **limits)
    traits = engine._traits
    return Driver(
        Engine(engine.runner, engine._loop, traits=traits, limits=limits, prefix_cache=prefix_cache)
    )


def preempted(driver, requests):
    """Every few steps, urgent requests take all the places.

    So requests lose their KV at any stage of a block.
    """
    driver.add(*requests)
    updates = []
    steps = 0
    while not driver.idle:
        steps += 1
        if steps in (2, 5, 11, 17, 30, 47):
            places = driver.engine.limits.max_running
            # Some families take only one block length.
            settings = asdict(requests[0].settings)
            driver.add(*(request([1], 1, priority=-1, **settings) for _ in range(places)))
        updates += driver.step()
    joined = join_updates(updates)
    return [joined[each.key] for each in requests]


def first_commit(each, whole_blocks):
    block_length = each.settings.block_length
    return block_length - len(each.prompt) % block_length if whole_blocks else block_length


def remainder(each, answer, committed):
    """What a router sends to another shard after a failover."""
    return replace(
        each,
        prompt=each.prompt + answer.token_ids[:committed],
        max_tokens=each.max_tokens - committed,
    )


def assert_same_bits_every_way(driver, requests):
    loop = driver.engine._loop
    alone = [answers(fresh(driver), [each])[0] for each in requests]
    assert all(
        len(answer.logprobs) == each.max_tokens
        for answer, each in zip(alone, requests, strict=True)
    )
    expected = list(map(bits, alone))
    assert_same(
        "in company", list(map(bits, answers(fresh(driver), requests, stagger=1))), expected
    )

    # A full-attention request that moves starts its warm-up and smoothing again.
    movable = [
        pair for pair in zip(requests, alone, strict=True) if not pair[0].settings.cont_weight
    ]
    movable = [(each, answer) for each, answer in movable if not each.settings.warmup_steps]
    cuts = [first_commit(each, loop.whole_blocks) for each, _ in movable]
    moved = answers(
        fresh(driver), [remainder(*pair, cut) for pair, cut in zip(movable, cuts, strict=True)]
    )
    tails = [bits(answer, skip=cut) for (_, answer), cut in zip(movable, cuts, strict=True)]
    assert_same("resumed elsewhere", list(map(bits, moved)), tails)
    if not loop.exact_cache:
        return

    sharing = fresh(driver, prefix_cache=True, token_budget=1000)
    assert_same(
        "all at once, in small chunks", list(map(bits, answers(sharing, requests))), expected
    )
    cached = answers(sharing, requests)
    assert_same("from the prefix cache", list(map(bits, cached)), expected)
    for each, answer in zip(requests, cached, strict=True):
        unit = math.lcm(each.settings.block_length if loop.whole_blocks else 1, 32)
        assert answer.stats.cached_tokens >= (len(each.prompt) - 1) // unit * unit

    for prefix_cache in (False, True):
        interrupted = preempted(fresh(driver, prefix_cache), requests)
        assert all(answer.stats.preemptions for answer in interrupted)
        assert_same(
            f"preempted, prefix cache {prefix_cache}", list(map(bits, interrupted)), expected
        )


@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        ("llada2.2-mini", {"rule": "indel", "steps": 5, "max_post_edit_steps": 2}),
        ("nemotron-14b", {"loop": "seeded", "rule": "fixed", "steps": 5}),
        ("nemotron-14b", {"loop": "speculative", "threshold": 0.0}),
        ("sdar-30b-a3b", {"rule": "fixed", "steps": 5}),
        ("sdar-4b", {"rule": "fixed", "steps": 5}),
        ("dream-7b", {"rule": "scheduled", "steps": 5}),
        ("fast-dllm-7b", {"threshold": 0.0}),
        ("diffusiongemma", {"max_denoising_steps": 4}),
    ],
)
def test_each_familys_own_loop_or_rule(shape, settings, tmp_path):
    require_free_memory(24)
    folder = shortened(shape, tmp_path, layers=3)
    driver = make_engine(folder, 100_000, kv_tokens=65536, context_length=4096, **RANDOM)
    block_length = Checkpoint(str(folder)).block_length or 32
    requests = []
    for each in varied_requests(12, 3000, lambda _: settings, max_tokens=block_length + 24):
        requests.append(replace(each, settings=replace(each.settings, block_length=block_length)))
    assert_same_bits_every_way(driver, requests)


def test_at_the_full_shape_of_llada2_mini():
    require_free_memory(44)
    driver = make_engine(
        SHAPES / "llada2-mini", MASK_IDS["llada2-mini"], kv_tokens=131072, **RANDOM
    )
    assert_same_bits_every_way(driver, varied_requests(64, 10_000, every_rule))


@pytest.mark.parametrize(
    "options",
    [
        {"quantization": "fp8"},
        {"pack_weights": False},
        {"dtype": "float16"},
        {"dtype": "float32"},
        {"cuda_graphs": False},
    ],
    ids=["fp8", "unpacked", "float16", "float32", "no graphs"],
)
def test_block_diffusion(options, tmp_path):
    require_free_memory(12)
    folder = shortened("llada2-mini", tmp_path, layers=3)
    driver = make_engine(
        folder, MASK_IDS["llada2-mini"], kv_tokens=32768, step_tokens=2048, **RANDOM | options
    )
    assert_same_bits_every_way(driver, varied_requests(16, 3000, every_rule))


def test_cut_offs_penalties_and_details(tmp_path):
    def settings_of(number):
        steering = [
            {"top_p": 0.9},
            {"top_k": 40, "top_p": 0.8},
            {"min_p": 0.1, "top_logprobs": 3},
            {"repetition_penalty": 1.3},
            {"logit_bias": {7: 3.0, 40_000: 2.5}, "top_k": 5},
            {},
        ]
        return {"rule": "fixed", "steps": 4} | steering[number % 6]

    require_free_memory(12)
    folder = shortened("llada2-mini", tmp_path, layers=3)
    driver = make_engine(
        folder, MASK_IDS["llada2-mini"], kv_tokens=32768, step_tokens=2048, **RANDOM
    )
    assert_same_bits_every_way(driver, varied_requests(18, 3000, settings_of))


def test_the_smallest_widths():
    driver = make_engine(DATA / "llada2", MASK, device="cuda", dtype="bfloat16", step_tokens=1024)
    assert_same_bits_every_way(driver, varied_requests(16, 1200, every_rule, vocabulary=500))


@pytest.mark.parametrize("shape", ["llada-8b", "llada-moe"])
def test_full_attention(shape, tmp_path):
    def settings_of(number):
        caches = [
            {"cache": "none"},
            {"cache": "prefix"},
            {"cache": "dual", "prefix_look": 5, "after_look": 9},
        ]
        rule = ["threshold", "credit", "hierarchy", "fixed"][number % 4]
        smoothing = {"cont_weight": 0.3, "warmup_steps": 2} if number % 7 < 3 else {}
        return {"rule": rule, **caches[number % 3], **smoothing}

    require_free_memory(12)
    folder = shortened(shape, tmp_path, layers=2)
    driver = make_engine(folder, MASK_IDS[shape], kv_tokens=32768, step_tokens=2048, **RANDOM)
    assert_same_bits_every_way(driver, varied_requests(16, 2500, settings_of))


def test_jacobi(tmp_path):
    folder = shortened("llada2-mini", tmp_path, layers=4, **SMOLLM2)
    driver = make_engine(folder, None, kv_tokens=32768, step_tokens=2048, **RANDOM)
    assert_same_bits_every_way(driver, varied_requests(16, 3000, lambda _: {}))


@pytest.mark.parametrize("ep", [1, 2])
def test_two_ranks_through_the_router(ep, tmp_path):
    def settings_of(number):
        return {"rule": "fixed", "steps": 2} if number % 2 else {"rule": "credit", "threshold": 0.0}

    def keywords(each, **more):
        changed = {
            name: value
            for name, value in asdict(each.settings).items()
            if value != getattr(Settings, name)
        }
        return (
            {"max_tokens": each.max_tokens, "ignore_eos": True, "logprobs": True, "seed": 0}
            | changed
            | more
        )

    async def interrupted(address):
        """Urgent requests arrive once every request has committed a block."""
        async with AsyncClient(address) as client:

            async def read(each, started):
                events = []
                async for event in client.stream(
                    each.prompt, **keywords(each, cache_salt="preempted")
                ):
                    events.append(event)
                    started.set()
                token_ids = [token_id for event in events for token_id in event.token_ids]
                return (token_ids, [value for event in events for value in event.logprobs]), events[
                    -1
                ].stats

            started = asyncio.Event()
            reading = asyncio.gather(*(read(each, started) for each in requests))
            await started.wait()
            await asyncio.gather(
                *(
                    client.generate([1], max_tokens=30, rule="fixed", steps=4, priority=-1)
                    for _ in requests
                )
            )
            return await reading

    require_free_memory(16)
    requests = varied_requests(8, 1300, settings_of, max_tokens=72)
    flags = RANDOM | {
        "model": str(shortened("llada2-mini", tmp_path, layers=2)),
        "kv_tokens": 16384,
        "max_running": 8,
    }
    flags |= {"tp": 2, "ep": ep, "ranks_share_gpu": torch.cuda.device_count() < 2}
    with Stack(step_tokens=256, step_timeout=120, gpu_memory_fraction=1.0, **flags) as stack:
        alone = [stack.client.generate(each.prompt, **keywords(each)) for each in requests]
        expected = list(map(bits, alone))
        together = stack.generate_all(
            [(each.prompt, keywords(each, cache_salt="cold")) for each in requests]
        )
        assert_same("in company", list(map(bits, together)), expected)

        cached = stack.generate_all([(each.prompt, keywords(each)) for each in requests])
        assert any(reply.usage.cached_tokens for reply in cached)
        assert_same("from the prefix cache", list(map(bits, cached)), expected)

        answers_of_streams, stats = zip(*asyncio.run(interrupted(stack.address)), strict=True)
        assert sum(each.preemptions for each in stats) >= 4
        assert_same("preempted", answers_of_streams, expected)

        cuts = [first_commit(each, whole_blocks=True) for each in requests]
        moved = [remainder(*triple) for triple in zip(requests, alone, cuts, strict=True)]
        resumed = stack.generate_all(
            [(each.prompt, keywords(each, cache_salt="moved")) for each in moved]
        )
        assert_same("resumed elsewhere", list(map(bits, resumed)), list(map(bits, alone, cuts)))
