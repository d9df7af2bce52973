"""LLaDA2.2: LLaDA2's tensors, with experts chosen by block, and tokens that delete and insert."""

from dataclasses import replace
from functools import partial

from demask_shard.models.config import ExpertPool, ModelConfig
from demask_shard.models.families import llada2
from demask_shard.models.loading.config_reader import ConfigReader


def read_config(config: ConfigReader) -> ModelConfig:
    model = llada2.read_config(config, grouped=False)
    assert model.moe
    pool = ExpertPool(size=config.count("expert_capacity"), block_length=config.count("block_size"))
    indel_ids = None
    if "delete_token_id" in config or "split_token_id" in config:
        indel_ids = (
            config.count("delete_token_id", least=0),
            config.count("split_token_id", least=0),
        )
    return replace(model, moe=replace(model.moe, pool=pool), indel_ids=indel_ids)


FAMILY = replace(
    llada2.FAMILY,
    name="llada2_2",
    recognizes=partial(llada2.recognizes, with_pool=True),
    read_config=read_config,
    own_rules=("indel",),
    # A pool is chosen by the positions of one block, so a step must consist of such blocks.
    fixed_block_length=True,
)
