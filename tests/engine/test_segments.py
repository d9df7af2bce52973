"""What segments and layer descriptions can say beyond what today's loops and families ask."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from demask_shard.decoding.cohort import Cohort, Commit
from demask_shard.decoding.loops.block_diffusion import BlockDiffusion
from demask_shard.decoding.predictions import Predictions
from demask_shard.engine.engine import Engine
from demask_shard.kernels.weights import Weight
from demask_shard.models.layers.linear import Adapter
from demask_shard.models.loading.checkpoint import Checkpoint
from demask_shard.models.loading.sources import SafetensorsSource
from demask_shard.models.loading.weights import load_weights
from demask_shard.models.specs import FeedForwardSpec, LayerSpec, uniform_layers
from demask_shard.models.transformer import Transformer
from demask_shard.step.rows import greedy_rows
from demask_shard.step.segments import Pass, Segment
from tests.support.checkpoints import DATA, MASK, edit_weights, random_prompt
from tests.support.engines import (
    TRAITS,
    Driver,
    logits_of,
    make_engine,
    request,
    run,
    segment,
    states_of,
)


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="module")
def engine(device):
    return make_engine(device=device, step_tokens=512)


class TryOpenings(BlockDiffusion):
    """Reads its prompt and asks what would follow each of three openings of the next block.

    It does both in one step.
    """

    OPENINGS = (5, 6, 7)
    scratch_pages = len(OPENINGS)

    def _next_segments(self):
        segments = [self._segment(self.cached, self.block_start)]
        for index, opening in enumerate(self.OPENINGS):
            token_ids = np.array([opening] + [MASK] * 31, np.int32)
            segments.append(
                Segment(
                    self.block_start,
                    token_ids,
                    self.table,
                    self.visibility,
                    first_scratch_page=index,
                )
            )
        return segments

    @classmethod
    def form_cohort(cls, loops, first_tokens):
        return OpeningsCohort(
            [first + loop.offer.tokens for loop, first in zip(loops, first_tokens, strict=True)]
        )


class OpeningsCohort(Cohort):
    def __init__(self, end_tokens):
        self.rows = greedy_rows([end - back for end in end_tokens for back in (95, 63, 31)])

    def advance(self, summaries):
        predictions = Predictions.gather(summaries, np.arange(len(summaries)).reshape(-1, 3))
        return {
            index: Commit(ids.tolist(), None, None)
            for index, ids in enumerate(predictions.candidate)
        }


def test_several_segments_of_one_request_share_its_context_and_keep_their_own_kv_on_scratch_pages(
    engine,
):
    runner, limits = engine.engine.runner, engine.engine.limits
    trying = Driver(Engine(runner, TryOpenings, traits=TRAITS, limits=limits, prefix_cache=False))
    prompts = [random_prompt(64), random_prompt(32)]
    for prompt, token_ids in zip(
        prompts, run(trying, [request(prompt, 3) for prompt in prompts]), strict=True
    ):
        canvases = [[*prompt, opening] + [MASK] * 31 for opening in TryOpenings.OPENINGS]
        assert token_ids == [
            logits_of(engine.model, canvas, 32)[-31, :MASK].argmax() for canvas in canvases
        ]
    assert trying.load.forwards == 1
    assert trying.load.free_pages == trying.load.total_pages


def test_causal_text_and_an_open_block_off_the_grid_share_a_step(engine):
    text, pages = random_prompt(45), [1, 0]
    block = segment(45, [MASK] * 8, pages, block_length=8, origin=45)
    together = states_of(engine.model, [segment(0, text, pages), block], 2)
    torch.testing.assert_close(
        together[:45], states_of(engine.model, [segment(0, text, pages)], 2), atol=1e-3, rtol=0
    )

    changed_end = replace(block, token_ids=np.array([MASK] * 7 + [3], np.int32))
    changed = states_of(engine.model, [segment(0, text, pages), changed_end], 2)
    assert torch.allclose(changed[:45], together[:45], atol=1e-4)
    # The block's first position sees its last.
    assert not torch.allclose(changed[45], together[45], atol=1e-2)


def test_a_position_depends_on_nothing_beyond_its_lookback(engine):
    reach = 3 * len(engine.model.layers)
    text = random_prompt(60)

    def last_state(changed_position):
        token_ids = [*text[:changed_position], 501, *text[changed_position + 1 :]]
        return states_of(engine.model, [segment(0, token_ids, [0, 1], lookback=3)], 2)[-1]

    assert torch.allclose(last_state(0), last_state(59 - reach - 1), atol=1e-4)
    assert not torch.allclose(last_state(0), last_state(56), atol=1e-2)


def test_an_adapter_applies_to_the_segments_that_ask_for_it_as_if_it_were_merged(device):
    model = make_engine("sdar", device=device, cuda_graphs=False).model
    token_ids, linear = random_prompt(8), model.layers[0].attention.output
    plain = states_of(model, [segment(0, token_ids, [0], 4)], 1)

    outputs, inputs = linear.weight.values.shape
    generator = torch.Generator().manual_seed(0)
    down, up = (
        torch.randn(*shape, generator=generator).to(device) / 8
        for shape in ((4, inputs), (outputs, 4))
    )
    linear.adapter = Adapter(Weight(down), Weight(up))
    both = states_of(
        model, [segment(0, token_ids, [0], 4), segment(0, token_ids, [1], 4, kind=Pass.ADAPTED)], 2
    )

    linear.adapter = None
    linear.weight.values.add_(up @ down)
    merged = states_of(model, [segment(0, token_ids, [0], 4)], 1)
    torch.testing.assert_close(both, torch.cat([plain, merged]), atol=1e-3, rtol=0)
    assert not torch.allclose(plain, merged, atol=1e-2)


def test_layers_of_different_shapes_get_kv_of_their_own_shapes(engine):
    config, backend = engine.model.config, engine.model.backend
    usual = uniform_layers(config)[0]
    wide = replace(usual.attention, kv_heads=1, head_dim=2 * config.head_dim)
    model = Transformer(config, [usual, LayerSpec(wide, FeedForwardSpec(48))], MASK, backend)
    shapes = [tuple(kv.shape) for kv in model.new_cache(64, False).kv]
    assert shapes == [
        (2, 64, config.num_kv_heads, config.head_dim),
        (2, 64, 1, 2 * config.head_dim),
    ]
    assert model.cache_bytes_per_slot(False) == 4 * 2 * (config.num_kv_heads + 2) * config.head_dim


@pytest.mark.parametrize("quantization", ["none", "fp8"])
def test_loading_again_in_place_gives_the_answers_of_a_fresh_engine(device, quantization, tmp_path):
    folder = shutil.copytree(DATA / "llada2_merged", tmp_path / "changed")
    edit_weights(
        folder,
        lambda tensors: tensors.update({name: each.roll(1, -1) for name, each in tensors.items()}),
    )
    options = {"device": device, "quantization": quantization, "step_tokens": 128}
    engine, each = (
        make_engine("llada2_merged", **options),
        request(random_prompt(20), 12, rule="soft"),
    )
    before = run(engine, [each])

    source = SafetensorsSource(Checkpoint(str(folder)))
    load_weights(engine.model.weight_copies(source.layout), source)
    assert run(engine, [each]) == run(make_engine(folder, **options), [each]) != before
