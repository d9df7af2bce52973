"""Fast-dLLM v2: Dream's tensors and shift, under a block-causal mask."""

from demask_shard.models.families import dream
from demask_shard.models.families.family import Family, KnownToken
from demask_shard.models.families.llama_layout import dense_layout

FAMILY = Family(
    name="fast_dllm",
    recognizes=lambda config: config.get("model_type", str) == "Fast_dLLM_Qwen",
    read_config=dream.read_config,
    layout=dense_layout,
    loop="subblock",
    shifted=True,
    mask=KnownToken("|<MASK>|", 151665),
    stops=(KnownToken("<|endoftext|>", 151643), KnownToken("<|im_end|>", 151645)),
    published_vocab_size=151936,
    block_length_key="bd_size",
)
