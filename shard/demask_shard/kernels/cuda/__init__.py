"""The Triton kernels. Each function has the meaning and the signature of its twin in `reference`.

No launch depends on a tensor's contents, so all of them can be captured in CUDA graphs. Tensors are contiguous.
"""

from demask_shard.kernels.cuda.attention import attend, tile_tokens
from demask_shard.kernels.cuda.dense import add_rms_norm, blend_inputs, gated_silu, linear_float32, sum_choices
from demask_shard.kernels.cuda.experts import run_experts
from demask_shard.kernels.cuda.head import summarize_greedily
from demask_shard.kernels.cuda.pieces import divide_attention
from demask_shard.kernels.cuda.rotary import rotate_and_store
from demask_shard.kernels.cuda.router import route
from demask_shard.kernels.cuda.sampling import summarize_logits
from demask_shard.kernels.cuda.summaries import merge_summaries

__all__ = [
    "add_rms_norm",
    "attend",
    "blend_inputs",
    "divide_attention",
    "gated_silu",
    "linear_float32",
    "merge_summaries",
    "rotate_and_store",
    "route",
    "run_experts",
    "sum_choices",
    "summarize_greedily",
    "summarize_logits",
    "tile_tokens",
]
