"""The kernels on a step whose tokens lie in lanes, with padding between them."""

import pytest
import torch

from demask_shard.kernels import Kernels, cuda, reference
from demask_shard.models.layers.attention import Attention
from demask_shard.models.layers.backend import Backend
from demask_shard.models.layers.rotary import position_tables
from demask_shard.models.specs import AttentionSpec, RotarySpec
from demask_shard.parallel.split import Split
from demask_shard.running.packing import pack_lanes
from demask_shard.step.pages import NO_SLOT, PAGE_SIZE
from tests.support.engines import on_device, segment

GROUPS, PAGES, LANE, WIDTH = 4, 4, 64, 64
ROTARY = RotarySpec(channels=32, theta=1e4, max_positions=128)
SPEC = AttentionSpec(heads=4, kv_heads=2, head_dim=32, qk_norm=True, rotary=ROTARY)
# The first and the third group have no work. A group's pages follow those of the group before.
LANES = [
    [],
    [segment(32, [0] * 32, [5, 4]), segment(0, [0] * 7, [6])],
    [],
    [segment(0, [0] * 64, [15, 12])],
]


def attention_of(module, split):
    device = torch.get_default_device()
    kernels = Kernels.from_module(module)
    backend = Backend(device=device, dtype=torch.float32, kernels=kernels, split=split)
    attention = Attention(SPEC, WIDTH, 1e-6, position_tables(SPEC, device), backend)
    torch.manual_seed(0)
    for linear in (attention.qkv, attention.output):
        linear.weight.values.normal_(0, 0.1)
    return attention


@pytest.mark.parametrize(
    "module", [reference, pytest.param(cuda, marks=pytest.mark.long)], ids=["twins", "kernels"]
)
def test_the_groups_outputs_add_up_to_that_of_one_rank_with_all_pages(module):
    inputs = on_device(pack_lanes(LANES, LANE), torch.get_default_device())
    batch, plain_batch = module.place_tokens(inputs), reference.place_tokens(inputs)
    assert torch.equal(batch.slots, plain_batch.slots)
    is_real = batch.slots != NO_SLOT
    assert is_real.view(GROUPS, LANE).sum(1).tolist() == [0, 39, 0, 64]

    whole = attention_of(reference, Split())
    x, kv = (
        torch.randn(GROUPS * LANE, WIDTH),
        torch.randn(whole.kv_shape(GROUPS * PAGES * PAGE_SIZE)),
    )
    caches = [part.clone(memory_format=torch.contiguous_format) for part in kv.chunk(GROUPS, dim=1)]
    expected = whole(x, kv, whole.plan(plain_batch, kv))

    total = torch.zeros_like(x)
    for rank, own_kv in enumerate(caches):
        attention = attention_of(module, Split(rank, GROUPS, attention_groups=GROUPS))
        total += attention(x, own_kv, attention.plan(batch, own_kv))
    torch.testing.assert_close(total[is_real], expected[is_real], atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(torch.cat(caches, dim=1), kv, atol=1e-4, rtol=1e-4)
