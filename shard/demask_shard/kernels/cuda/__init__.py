"""The Triton kernels. Each function has the meaning and the signature of its twin in `reference`.

Two rules hold for all of them. No launch depends on a tensor's contents, so CUDA graphs can capture
it. And the order of every sum depends only on the model's shape and on absolute positions, so a
token gets the same bits in any batch.
"""

from demask_shard.kernels.cuda.attention import attend
from demask_shard.kernels.cuda.attention_plan import plan_attention
from demask_shard.kernels.cuda.controls import adjust_logits, cut_candidates
from demask_shard.kernels.cuda.entropy import entropy
from demask_shard.kernels.cuda.expected_embeddings import expected_embeddings
from demask_shard.kernels.cuda.experts import run_experts
from demask_shard.kernels.cuda.gemma_norms import (
    norm_after_feed_forwards,
    norm_before_feed_forwards,
)
from demask_shard.kernels.cuda.head import fuses_head, summarize_greedily
from demask_shard.kernels.cuda.logits import cap_logits, probabilities
from demask_shard.kernels.cuda.placement import place_tokens
from demask_shard.kernels.cuda.pointwise import add_rms_norm, blend_inputs, sum_experts
from demask_shard.kernels.cuda.products import (
    fix_cublas_summation_order,
    gated_linear,
    linear,
    linear_float32,
)
from demask_shard.kernels.cuda.rotary import rotate_and_store
from demask_shard.kernels.cuda.routing import route
from demask_shard.kernels.cuda.sampling import summarize_logits
from demask_shard.kernels.cuda.summaries import merge_summaries

__all__ = [
    "add_rms_norm",
    "adjust_logits",
    "attend",
    "blend_inputs",
    "cap_logits",
    "cut_candidates",
    "entropy",
    "expected_embeddings",
    "fix_cublas_summation_order",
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
