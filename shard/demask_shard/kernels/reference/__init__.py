"""Every operation in plain PyTorch.

Shapes use T tokens, D hidden size, H query heads, K key/value heads, d head size, E experts,
I feed-forward width, V token ids and R rows.
"""

from demask_shard.kernels.reference.attention import attend, plan_attention, rotate_and_store
from demask_shard.kernels.reference.controls import adjust_logits, cut_candidates
from demask_shard.kernels.reference.experts import route, run_experts
from demask_shard.kernels.reference.gemma_norms import (
    norm_after_feed_forwards,
    norm_before_feed_forwards,
)
from demask_shard.kernels.reference.logits import cap_logits, probabilities
from demask_shard.kernels.reference.placement import place_tokens
from demask_shard.kernels.reference.pointwise import (
    add_rms_norm,
    blend_inputs,
    sum_experts,
)
from demask_shard.kernels.reference.products import (
    expected_embeddings,
    gated_linear,
    linear,
    linear_float32,
)
from demask_shard.kernels.reference.sampling import (
    entropy,
    fuses_head,
    merge_summaries,
    summarize_greedily,
    summarize_logits,
)

__all__ = [
    "add_rms_norm",
    "adjust_logits",
    "attend",
    "blend_inputs",
    "cap_logits",
    "cut_candidates",
    "entropy",
    "expected_embeddings",
    "fuses_head",
    "gated_linear",
    "linear",
    "linear_float32",
    "merge_summaries",
    "norm_after_feed_forwards",
    "norm_before_feed_forwards",
    "place_tokens",
    "plan_attention",
    "probabilities",
    "rotate_and_store",
    "route",
    "run_experts",
    "sum_experts",
    "summarize_greedily",
    "summarize_logits",
]
