"""Tensor and expert parallelism, on gloo."""

import os

import pytest
import torch

from demask_common.errors import StartupError
from demask_launcher import DiffusionLLMServing, SamplingParams
from demask_launcher.gpus import shard_environments
from demask_shard.kernels import kernels_for
from demask_shard.models.layers.backend import Backend
from demask_shard.models.loading.checkpoint import Checkpoint
from demask_shard.models.loading.sources import SafetensorsSource
from demask_shard.models.transformer import Transformer
from demask_shard.parallel.split import Split
from tests.support.checkpoints import (
    DATA,
    EOS,
    MASK,
    llama_checkpoint,
    random_prompt,
    reference_flags,
)
from tests.support.engines import fingerprint_of, make_engine, request, run
from tests.support.servers import Server, Stack, run_demask
from tests.support.traces import OWN_FAMILIES, assert_matches, load_traces, options_of

MOE = ("llada2", "llada_moe")
NARROW = [("llada", 2, 1), *((family, 2, ep) for family in MOE for ep in (1, 2))]
WIDE = [
    ("llada", 4, 1),
    *((family, 4, ep) for family in MOE for ep in (1, 4)),
    ("llada_moe", 4, 2),
    ("llada2", 8, 1),
    ("llada2", 8, 4),
]
OWN = [(family, 2, 1) for family in OWN_FAMILIES]
OWN += [(family, 2, 2) for family in ("llada2_2", "sdar_moe")]


@pytest.mark.parametrize(
    ("family", "tp", "ep"),
    [
        *NARROW,
        pytest.param("llada2", 4, 2, marks=pytest.mark.slow),
        pytest.param("gemma", 2, 2, marks=pytest.mark.slow),
        *(pytest.param(*split, marks=pytest.mark.long) for split in WIDE + OWN),
    ],
)
def test_traces_hold(family, tp, ep):
    cases = load_traces(family)
    with Stack(**reference_flags(family, tp=tp, ep=ep)) as stack:
        assert len(stack.shard.descendants()) == tp
        control_ids = {"mask_id": None, "stop_id": ()} if family == "gemma" else {}
        assert stack.shard.fingerprint() == fingerprint_of(DATA / family, **control_ids)
        replies = stack.generate_all([(case["prompt"], options_of(case)) for case in cases])
    for case, reply in zip(cases, replies, strict=True):
        assert_matches(reply, case)


@pytest.mark.slow
def test_fp8_shards_are_pooled_only_if_they_round_their_weights_alike():
    """A rank rounds its own part of a row, and --tp cuts attention's output projection."""

    def fingerprint_under(**split):
        with Server("shard", **reference_flags("llada2", quantization="fp8", **split)) as shard:
            return shard.fingerprint()

    whole = fingerprint_of(DATA / "llada2", quantization="fp8")
    assert fingerprint_under(tp=1) == whole
    assert len({whole, fingerprint_under(tp=2), fingerprint_under(tp=2, ep=2)}) == 3


@pytest.mark.parametrize("family", ["sdar", "llama"])
def test_sampled_tokens_equal_those_of_one_rank(family, tmp_path):
    folder, mask_id = (
        (DATA / "sdar", MASK) if family == "sdar" else (llama_checkpoint(tmp_path), None)
    )
    prompt, settings = random_prompt(21), {"block_length": 4, "temperature": 3.0, "seed": 2}
    with Stack(**reference_flags(folder, tp=2, mask_id=mask_id)) as stack:
        reply = stack.client.generate(prompt, max_tokens=24, ignore_eos=True, **settings)
    assert [reply.token_ids] == run(make_engine(folder, mask_id), [request(prompt, 24, **settings)])


def test_dinfers_interface_splits_too():
    case = load_traces("llada2")[2]
    params = SamplingParams(mask_id=MASK, eos_id=EOS, ep_size=2)
    with DiffusionLLMServing(
        DATA / "llada2_merged", sample_params=params, num_gpus=0, tpep_size=2
    ) as server:
        assert server.generate(torch.tensor([case["prompt"]]), 40, 32).tolist() == [
            case["prompt"] + case["expected"]
        ]


def empty_share(name, rank=0, tp=1, ep=1):
    checkpoint, cpu = Checkpoint(str(DATA / name)), torch.device("cpu")
    backend = Backend(
        device=cpu, dtype=torch.float32, kernels=kernels_for(cpu), split=Split(rank, tp, ep)
    )
    model = Transformer(
        checkpoint.config, checkpoint.family.describe_layers(checkpoint.config), MASK, backend
    )
    return model.weight_copies(SafetensorsSource(checkpoint).layout)


def bytes_allocated(loads):
    storages = [load.destination.values.untyped_storage() for load in loads]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


@pytest.mark.parametrize(
    ("name", "tp", "ep"), [("llada", 4, 1), ("llada_moe_fused", 4, 2), ("llada2", 4, 4)]
)
def test_each_rank_holds_only_its_share(name, tp, ep):
    whole = bytes_allocated(empty_share(name))
    shares = [bytes_allocated(empty_share(name, rank, tp, ep)) for rank in range(tp)]
    assert sum(shares) < 1.03 * whole  # norms and routers are copied
    assert max(shares) == min(shares)  # The shared expert is spread too.


@pytest.mark.parametrize(
    ("name", "tp", "ep", "message"),
    [
        ("llada2", 3, 1, "--tp 3 must divide or be a multiple of the 4 key/value heads"),
        ("llada2", 16, 1, "--tp 16 must divide the number of heads, 8"),
        ("llada2", 2, 4, "--ep 4 must divide --tp 2"),
        ("llada", 2, 2, "--ep 2 needs a model with experts"),
    ],
)
def test_an_impossible_split_is_refused(name, tp, ep, message):
    with pytest.raises(StartupError, match=message):
        empty_share(name, 0, tp, ep)


def test_the_refusal_is_one_message_however_many_ranks_there_are():
    result = run_demask("serve", port=0, device="cpu", **reference_flags("llada", tp=2, ep=2))
    assert (result.returncode, result.stderr) == (1, b"Error: --ep 2 needs a model with experts\n")


def test_shards_on_a_cpu_share_only_the_cores_that_they_may_use(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        assert shard_environments([], shards=1, ranks=1) == [{"OMP_NUM_THREADS": "1"}]
    finally:
        os.sched_setaffinity(0, allowed)


def test_shards_get_disjoint_gpus_from_the_chosen_first():
    gpus = ["7", "6", "5", "4", "3"]
    assert [
        each["CUDA_VISIBLE_DEVICES"] for each in shard_environments(gpus, 2, 2, first_gpu=1)
    ] == ["6,5", "4,3"]
    with pytest.raises(StartupError, match="need 6 GPUs, but there are 5"):
        shard_environments(gpus, 2, 2, first_gpu=2)
