"""The tokens per second that an H100 allows in bfloat16.

The limit is calculated from the weights that a workload uses.
"""

import math

from benchmarks.full_attention import BYTES_PER_SECOND
from benchmarks.throughput import BLOCK_LENGTH, SHAPE, STEPS
from demask_launcher.load import Workload
from demask_shard.models.loading.checkpoint import Checkpoint

FLOPS = 800e12  # what an H100 reaches on a large bfloat16 matrix product


def limit(workload: Workload, experts_touched: float) -> float:
    """Each step reads the weights that it uses once, and the prompts cost their matrix products.

    All else is free.
    """
    checkpoint = Checkpoint(str(SHAPE))
    config, moe = checkpoint.config, checkpoint.config.moe
    assert moe
    head = embedding = config.vocab_size * config.hidden_size
    # This counts the weights of one expert in each layer.
    expert = (config.num_layers - moe.first_layer) * 3 * moe.expert_size * config.hidden_size
    total = sum(map(math.prod, checkpoint.family.layout(config, ()).shapes().values()))
    dense = total - embedding - head - moe.num_experts * expert

    steps = workload.max_tokens // BLOCK_LENGTH * STEPS
    decode_seconds = steps * 2 * (dense + experts_touched * expert + head) / BYTES_PER_SECOND
    weights_per_token = dense + moe.top_k * expert
    prefill_seconds = workload.requests * workload.prompt_tokens * 2 * weights_per_token / FLOPS
    return workload.requests * workload.max_tokens / (decode_seconds + prefill_seconds)
