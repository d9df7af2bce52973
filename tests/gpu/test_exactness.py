"""The tiny checkpoints in float32, on the Triton kernels with CUDA graphs."""

import pytest
import torch

from demask_shard.running import graphs
from demask_shard.scheduling.messages import Failure
from tests.models.test_fp8_checkpoints import BLOCKS, MODELOPT, ROWS, make_pair
from tests.support.checkpoints import (
    CHECKPOINTS,
    poisoned_checkpoint,
    random_prompt,
    reference_flags,
)
from tests.support.engines import largest_logit_error, make_engine, request, run
from tests.support.servers import Stack
from tests.support.traces import (
    FAMILIES,
    OWN_FAMILIES,
    assert_matches,
    assert_traces_hold,
    load_traces,
    options_of,
)

pytestmark = pytest.mark.gpu
SMALL = {"device": "cuda", "dtype": "float32", "kv_tokens": 8192, "step_tokens": 1024}


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_logits_match_the_authors_code(name):
    assert largest_logit_error(name, "cuda") < 1e-3


@pytest.mark.parametrize("family", FAMILIES + OWN_FAMILIES)
def test_traces_come_back_token_for_token(family):
    with Stack(**reference_flags(family, **SMALL)) as stack:
        assert "capturing CUDA graphs" in stack.shard.log
        assert_traces_hold(stack, load_traces(family))


@pytest.mark.parametrize(
    "pages_per_token", [graphs.PAGES_PER_TOKEN, 0], ids=["pages in the graph", "pages beside it"]
)
def test_sampled_tokens_equal_the_cpus_across_graph_sizes_and_beyond_them(
    monkeypatch, pages_per_token
):
    monkeypatch.setattr(graphs, "PAGES_PER_TOKEN", pages_per_token)
    requests = [
        request(random_prompt(9 * seed), 40, temperature=1.0, seed=seed) for seed in range(1, 9)
    ]
    requests.append(request(random_prompt(170), 150, block_length=160, rule="fixed", steps=2))
    assert run(make_engine(**SMALL | {"step_tokens": 256}), requests, stagger=3) == run(
        make_engine(), requests
    )


def test_nan_harms_neither_neighbours_nor_the_next_user_of_its_pages(tmp_path):
    engine = make_engine(poisoned_checkpoint(tmp_path, 505), **SMALL)
    healthy, poisoned = (
        request(random_prompt(3), 20, block_length=8),
        request([505, *random_prompt(90)], 20),
    )
    [expected] = run(engine, [healthy])
    assert run(engine, [poisoned, healthy]) == [Failure.NOT_FINITE, expected]
    assert run(engine, [poisoned]) == [Failure.NOT_FINITE]
    assert run(engine, [healthy]) == [expected]


@pytest.mark.parametrize(
    ("family", "ep", "groups"),
    [
        ("llada2", 1, 1),
        ("llada2", 2, 1),
        ("llada2", 2, 2),
        ("llada_moe", 1, 1),
        ("llada_moe", 2, 1),
        ("llada", 1, 1),
        ("llada", 1, 2),
    ],
)
def test_traces_hold_on_two_ranks_under_nccl(family, ep, groups):
    one_gpu = torch.cuda.device_count() < 2
    flags = SMALL | {
        "step_tokens": 256,
        "tp": 2,
        "ep": ep,
        "dp_attention": groups,
        "ranks_share_gpu": one_gpu,
        "step_timeout": 120,
    }
    with Stack(**reference_flags(family, **flags)) as stack:
        assert "capturing CUDA graphs" in stack.shard.log
        cases = load_traces(family)
        for case, reply in zip(
            cases, stack.generate_all([(c["prompt"], options_of(c)) for c in cases]), strict=True
        ):
            assert_matches(reply, case)


@pytest.mark.parametrize("recipe", [ROWS, BLOCKS, MODELOPT], ids=["rows", "blocks", "ModelOpt"])
def test_an_fp8_checkpoint_answers_as_its_expanded_twin(recipe, tmp_path):
    requests = [request(random_prompt(length), 40) for length in (5, 70)]
    stored, twin = make_pair(tmp_path, "llada2_merged", recipe)
    assert run(make_engine(stored, **SMALL), requests) == run(make_engine(twin), requests)
