"""The real sampler on logits that a test chooses."""

from types import SimpleNamespace

import torch

from demask_shard.kernels import kernels_for
from demask_shard.kernels.weights import Weight
from demask_shard.models.layers.backend import Backend
from demask_shard.models.layers.linear import Matrix
from demask_shard.models.model import Cache
from demask_shard.running.runner import Runner


def summaries_of(logits, head_inputs, mask_id):
    """The head is the identity, so a token's state is its logits."""
    size = logits.shape[1]
    device = torch.device("cpu")
    tables = SimpleNamespace(
        token_ids=range(size),
        mask_id=mask_id,
        logit_cap=None,
        head=Matrix(Weight(torch.eye(size))),
    )
    backend = Backend(device=device, dtype=torch.float32, kernels=kernels_for(device))
    runner = Runner(SimpleNamespace(tables=tables, backend=backend), Cache([], kept=None))
    runner.launch_head([head_inputs])
    [wave] = runner._waves
    return wave.in_row_order(runner._run_head(logits, wave).numpy())
