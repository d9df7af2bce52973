"""Data-parallel attention, on gloo."""

import pytest
import torch

from demask_common.errors import StartupError
from demask_shard.engine.model_setup import empty_model
from demask_shard.kernels import kernels_for
from demask_shard.models.layers.backend import Backend
from demask_shard.models.loading.checkpoint import Checkpoint
from demask_shard.parallel.split import Split
from tests.support.checkpoints import DATA, MASK, reference_flags
from tests.support.engines import fingerprint_of
from tests.support.servers import Stack, run_demask
from tests.support.traces import assert_matches, load_traces, options_of

slow, long = pytest.mark.slow, pytest.mark.long


@pytest.mark.parametrize(
    ("family", "tp", "ep", "groups"),
    [
        pytest.param("llada2", 2, 2, 2, marks=slow),
        pytest.param("llada2", 4, 4, 4, marks=long),
        pytest.param("llada2", 4, 2, 2, marks=long),
        pytest.param("llada_moe", 4, 1, 4, marks=long),
        *(
            pytest.param(family, 2, 2, 2, marks=long)
            for family in ("gemma", "llada2_2", "sdar_moe")
        ),
        *(
            pytest.param(family, 2, 1, 2, marks=long)
            for family in ("llada", "nemotron", "dream", "fast_dllm")
        ),
    ],
)
def test_traces_hold_with_uneven_and_empty_groups(family, tp, ep, groups):
    cases = load_traces(family)
    requests = [(case["prompt"], options_of(case)) for case in cases]
    with Stack(
        **reference_flags(family, tp=tp, ep=ep, dp_attention=groups, kv_tokens=4096)
    ) as stack:
        control_ids = {"mask_id": None, "stop_id": ()} if family == "gemma" else {}
        assert stack.shard.fingerprint() == fingerprint_of(DATA / family, **control_ids)
        assert stack.shard.load().total_pages == groups * 128
        replies = stack.generate_all(requests[:1]) + stack.generate_all(requests[1:])
        stack.shard.wait_idle()
    for case, reply in zip(cases, replies, strict=True):
        assert_matches(reply, case)


def share_of(tp, groups):
    cpu, split = torch.device("cpu"), Split(0, tp, attention_groups=groups)
    backend = Backend(device=cpu, dtype=torch.float32, kernels=kernels_for(cpu), split=split)
    return empty_model(Checkpoint(str(DATA / "llada2")), MASK, backend)


def test_where_heads_would_be_copied_a_rank_holds_a_position_in_as_few_bytes():
    """The model has 4 key/value heads. So two groups of four ranks hold twice what eight do."""
    copied, grouped = (share_of(8, groups).cache_bytes_per_slot(False) for groups in (1, 2))
    assert grouped == copied == share_of(1, 1).cache_bytes_per_slot(False) // 4


@pytest.mark.parametrize(
    ("tp", "groups", "message"),
    [
        (1, 2, "--dp-attention 2 must divide --tp 1"),
        (
            6,
            2,
            "--tp 6 over --dp-attention 2 must divide or be a multiple of the 4 key/value heads",
        ),
    ],
)
def test_an_impossible_split_is_refused(tp, groups, message):
    with pytest.raises(StartupError, match=message):
        share_of(tp, groups)


@long
@pytest.mark.parametrize("family", ["llada2", "gemma"])
def test_verify_passes(family):
    result = run_demask(
        "verify", device="cpu", **reference_flags(family, tp=2, ep=2, dp_attention=2)
    )
    assert result.returncode == 0, result.stdout + result.stderr
