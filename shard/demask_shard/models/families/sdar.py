"""SDAR's dense models: Qwen3 under a block-causal mask.

Qwen3 is Llama with query and key norms.
"""

from functools import partial

from demask_shard.models.families import llama
from demask_shard.models.families.family import Family, KnownToken
from demask_shard.models.families.llama_layout import dense_layout

FAMILY = Family(
    name="sdar",
    recognizes=lambda config: config.get("model_type", str) == "sdar",
    read_config=partial(llama.read_config, head_dim=128, max_positions=32768, qk_norm=True),
    layout=dense_layout,
    loop="block_diffusion",
    mask=KnownToken("<|MASK|>", 151669),
    stops=(KnownToken("<|endoftext|>", 151643), KnownToken("<|im_end|>", 151645)),
    published_vocab_size=151936,
    block_length_key="block_size",
    block_length_in_name=r"[-_.]b(4|8|16|32|64)(?![a-z\d])",  # as in SDAR-8B-Chat-b32
)
