"""Dream, Dream-Coder and DiffuCoder: Qwen2 under full attention.

Qwen2 is Llama with biases on queries, keys and values. As there, a row scores the next position.
"""

from demask_shard.models.config import ModelConfig
from demask_shard.models.families import llama
from demask_shard.models.families.family import Family, KnownToken
from demask_shard.models.families.llama_layout import dense_layout
from demask_shard.models.loading.config_reader import ConfigReader


def read_config(config: ConfigReader) -> ModelConfig:
    config.refuse("use_mrope")
    return llama.read_config(config, max_positions=32768, qkv_bias=True)


FAMILY = Family(
    name="dream",
    recognizes=lambda config: config.get("model_type", str) == "Dream",
    read_config=read_config,
    layout=dense_layout,
    loop="full_attention",
    own_rules=("scheduled",),
    shifted=True,
    mask=KnownToken("<|mask|>", 151666),
    stops=(
        KnownToken("<|endoftext|>", 151643),
        KnownToken("<|im_end|>", 151645),
        KnownToken("<|dlm_pad|>"),  # DiffuCoder pads its answers with it.
    ),
    published_vocab_size=152064,
    tokenizer_class="Qwen2Tokenizer",
)
