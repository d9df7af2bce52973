"""Holes, against plain decoding of the whole canvas."""

import asyncio
import random
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from demask import AsyncClient, DemaskError, Hole
from demask_common.settings import Settings
from demo.template import render_prompt
from demo.tokenizer import build_tokenizer, save_tokenizer
from tests.conftest import SHARED_STEP_TIMEOUT
from tests.support.checkpoints import MASK, copy_checkpoint, random_prompt, reference_flags
from tests.support.engines import make_engine
from tests.support.plain_decoding import decode_plainly
from tests.support.servers import Stack, user, wait_until


@pytest.fixture(scope="module")
def full_attention(tmp_path_factory):
    folder = copy_checkpoint("llada", tmp_path_factory.mktemp("model"))
    save_tokenizer(build_tokenizer(500), folder)
    flags = reference_flags("llada", model=str(folder), step_timeout=SHARED_STEP_TIMEOUT)
    with Stack(1, {"http_port": 0}, **flags) as stack:
        yield stack


def random_parts(rng):
    """Holes may come first, last or side by side, and the gaps may be longer than a block."""
    parts = [Hole(rng.randint(1, 11)) for _ in range(rng.randint(1, 3))]
    parts += [random_prompt(rng.choice([1, 3, 9, 70]), n) for n in range(rng.randint(0, 3))]
    rng.shuffle(parts)
    # A block that sees nothing but masks has equal logits everywhere, so rounding would decide.
    opening = [Hole(2), [5]] if rng.random() < 0.4 else [[5]]
    return opening + parts


def plain_fills(name, parts, **settings):
    canvas, holes = [], []
    for part in parts:
        if isinstance(part, Hole):
            holes.append(range(len(canvas), len(canvas) + part.max_tokens))
        canvas += [MASK] * part.max_tokens if isinstance(part, Hole) else part
    model = make_engine(name).model
    written = decode_plainly(model, canvas, Settings(**settings), whole_blocks=name == "llada2")
    return [[written[position] for position in hole] for hole in holes]


@pytest.mark.parametrize("name", ["llada2", "llada"])
@pytest.mark.parametrize("seed", range(10))
def test_fills_equal_plain_decoding(reference, full_attention, name, seed):
    rng = random.Random(seed)
    parts = random_parts(rng)
    settings = {"block_length": rng.choice([4, 8]), "cache": "none", "seed": seed}
    settings |= rng.choice([{"threshold": 0.3}, {"rule": "fixed", "steps": 2}])
    settings |= rng.choice(
        [{}, {"temperature": 2, "frequency_penalty": 2, "repetition_penalty": 2}]
    )
    client = (reference if name == "llada2" else full_attention).client
    fills = client.infill(parts, ignore_eos=True, top_logprobs=1, **settings).fills
    for fill, expected in zip(fills, plain_fills(name, parts, **settings), strict=True):
        assert fill.token_ids == [each.token_id for each in expected]
        assert fill.logprobs == pytest.approx([own[token] for token, own in expected], abs=1e-3)
        assert (fill.finish_reason, len(fill.top_logprobs)) == ("length", len(expected))
        assert fill.usage.prompt_tokens == sum(len(x) for x in parts if isinstance(x, list))


def test_a_stop_id_cuts_its_own_fill_and_no_other(reference):
    parts = [random_prompt(5), Hole(20), random_prompt(3), Hole(6)]
    first, second = reference.client.infill(parts, ignore_eos=True, block_length=8).fills
    stop_id = next(token for token in first.token_ids[2:] if token not in second.token_ids)
    options = {"ignore_eos": True, "block_length": 8, "stop_token_ids": [stop_id]}
    cut, whole = reference.client.infill(parts, **options).fills
    assert cut.token_ids == first.token_ids[: first.token_ids.index(stop_id)]
    assert (cut.finish_reason, cut.usage.completion_tokens) == ("stop", len(cut.token_ids))
    assert (whole.token_ids, whole.finish_reason) == (second.token_ids, "length")


@pytest.mark.slow
def test_a_gap_that_is_longer_than_a_step_is_read_like_a_prompt():
    parts = [[5], Hole(3), random_prompt(150), Hole(5), random_prompt(90, 1), Hole(2)]
    expected = [[each.token_id for each in fill] for fill in plain_fills("llada2", parts)]
    with Stack(step_tokens=64, **reference_flags("llada2")) as stack:
        for _ in range(2):  # The second time, the prefix cache has the gaps.
            fills = stack.client.infill(parts, ignore_eos=True).fills
            assert [fill.token_ids for fill in fills] == expected
        assert fills[-1].stats.forwards == fills[-1].stats.steps


def test_the_demo_model_fills_a_form(demo):
    prompt = render_prompt(user("Convert to JSON: Mia, 27, is a pilot in Tokyo."), tools=[])
    parts = [prompt + '[\n  {"name": "', Hole(1), '", "age": 27, "city": "', Hole(9)]

    async def infill():
        async with AsyncClient(demo.address) as client:
            return await client.infill(parts, stop='"')

    name, city = asyncio.run(infill()).fills
    assert (name.text, name.finish_reason) == ("Mia", "length")
    assert (city.text, city.finish_reason, city.stop_string) == ("Tokyo", "stop", '"')


def test_a_suffix_is_a_hole_that_sees_both_sides(full_attention):
    client = full_attention.client
    [fill] = client.infill(["Sort 5, ", Hole(12), ", 9"]).fills
    assert client.generate("Sort 5, ", suffix=", 9", max_tokens=12).token_ids == fill.token_ids
    assert client.generate("Sort 5, ", suffix=" Mia", max_tokens=12).token_ids != fill.token_ids

    fields = {"model": "llada", "prompt": "Sort 5, ", "suffix": ", 9", "max_tokens": 12}
    with openai.OpenAI(base_url=full_attention.router.http_url, api_key="unused") as api:
        whole = api.completions.create(**fields)
        chunks = list(api.completions.create(**fields, stream=True))
    assert whole.choices[0].text == "".join(chunk.choices[0].text for chunk in chunks) == fill.text
    assert whole.usage.prompt_tokens == fill.usage.prompt_tokens


def test_block_diffusion_refuses_a_suffix(demo):
    with pytest.raises(DemaskError, match="under block diffusion") as raised:
        demo.client.generate(user("Hi"), suffix="!")
    assert raised.value.field == "suffix"


@pytest.mark.parametrize(
    ("parts", "options", "field"),
    [
        ([], {}, "parts"),
        ("text", {}, "parts"),
        (["no hole"], {}, "parts"),
        ([Hole(2**31 - 1)], {}, "parts"),
        ([Hole(1)] * 5000, {}, "parts"),
        ([Hole(0)], {}, "parts[0]"),
        ([Hole(1), Hole(-5)], {}, "parts[1]"),
        ([Hole(1), [1]], {}, "parts[1]"),  # It is the mask's id.
        ([Hole(1), [1024]], {}, "parts[1]"),
        ([Hole(1), 5], {}, "parts[1]"),
        ([Hole(1)], {"max_tokens": 5}, "max_tokens"),
        ([Hole(1)], {"min_tokens": 1}, "min_tokens"),
        ([Hole(1)], {"regex": ""}, "regex"),
        ([Hole(1)], {"drafts": True}, "drafts"),
    ],
)
def test_bad_parts_are_refused_by_name(demo, parts, options, field):
    with pytest.raises(DemaskError) as raised:
        demo.client.infill(parts, **options)
    assert (raised.value.code.name, raised.value.field) == ("INVALID_ARGUMENT", field)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llada2", "llada"])
def test_fills_survive_a_failover(name):
    parts = [[5], Hole(3), random_prompt(20), Hole(100), random_prompt(9), Hole(100), [7]]
    options = {"ignore_eos": True, "block_length": 4, "threshold": 1, "presence_penalty": 2}
    with Stack(2, **reference_flags(name)) as stack, ThreadPoolExecutor() as threads:
        expected = stack.client.infill(parts, **options).fills
        for shard in stack.shards:
            shard.wait_idle()
        before = {shard: shard.load().forwards for shard in stack.shards}
        call = threads.submit(stack.client.infill, parts, **options)
        shard = stack.busy_shard()
        wait_until(lambda: shard.load().forwards > before[shard] + 10)
        shard.process.kill()
        fills = call.result().fills
    assert [fill.token_ids for fill in fills] == [fill.token_ids for fill in expected]
    assert (fills[0].failovers, fills[-1].failovers) == (0, 1)
