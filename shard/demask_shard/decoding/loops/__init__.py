"""A new loop is one file here and one entry in LOOPS."""

from demask_shard.decoding.loops.block_diffusion import BlockDiffusion
from demask_shard.decoding.loops.canvas import Canvas
from demask_shard.decoding.loops.full_attention import FullAttention
from demask_shard.decoding.loops.jacobi import Jacobi
from demask_shard.decoding.loops.loop import Loop
from demask_shard.decoding.loops.scoring import (
    BlockScorer,
    CausalScorer,
    FullAttentionScorer,
    Scorer,
)
from demask_shard.decoding.loops.seeded import Seeded
from demask_shard.decoding.loops.speculative import Speculative
from demask_shard.decoding.loops.subblock import SubBlock

LOOPS: dict[str, type[Loop]] = {
    "block_diffusion": BlockDiffusion,
    "full_attention": FullAttention,
    "jacobi": Jacobi,
    "seeded": Seeded,
    "speculative": Speculative,
    "subblock": SubBlock,
    "canvas": Canvas,
}

# How a family scores text, by its own loop. The seeded loop's models are causal too.
SCORERS: dict[type[Loop], type[Scorer]] = {
    BlockDiffusion: BlockScorer,
    SubBlock: BlockScorer,
    FullAttention: FullAttentionScorer,
    Jacobi: CausalScorer,
    Seeded: CausalScorer,
}
