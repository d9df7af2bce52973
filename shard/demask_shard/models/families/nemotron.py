"""Nemotron-Labs-Diffusion: Ministral 3, trained both causally and on open blocks.

Ministral 3 is Llama with YaRN, and with queries that grow with their position.
"""

from dataclasses import replace
from functools import partial

from demask_shard.models.config import ModelConfig, QueryScaling
from demask_shard.models.families import llama
from demask_shard.models.families.family import Family, KnownToken
from demask_shard.models.families.llama_layout import dense_layout
from demask_shard.models.loading.config_reader import ConfigReader


def read_config(config: ConfigReader) -> ModelConfig:
    config.expect("dlm_paradigm", "bidirectional")
    config.refuse("sliding_window", "tie_word_embeddings")
    rope = config.section("rope_parameters")
    if rope.get("rope_type", str, "default") == "yarn":
        _check_yarn(rope)
    query_scaling = None
    if beta := rope.get("llama_4_scaling_beta", float, 0.0):
        query_scaling = QueryScaling(beta, period=rope.count("original_max_position_embeddings"))
    model = llama.read_config(config, head_dim=128, max_positions=262144)
    return replace(
        model,
        rope_theta=rope.positive("rope_theta"),
        norm_eps=config.get("rms_norm_eps", float, 1e-5),
        query_scaling=query_scaling,
    )


def _check_yarn(rope: ConfigReader) -> None:
    """Only the published form of YaRN, which scales no cosine, is known to match its own code."""
    rope.expect("mscale_all_dim", rope.positive("mscale"), default=0)
    for key in ("attention_factor", "truncate"):
        if key in rope:
            raise rope.error(key, "is not supported in this family")


FAMILY = Family(
    name="nemotron",
    recognizes=lambda config: config.get("model_type", str) == "nemotron_labs_diffusion",
    read_config=read_config,
    layout=partial(dense_layout, root="encoder", head="diffusion_head"),
    loop="seeded",
    other_loops=("speculative", "jacobi"),
    mask=KnownToken(spelling=None, published_id=100),
    stops=(KnownToken("<|im_end|>", 11),),
    published_vocab_size=131072,
    block_length_key="block_size",
    draft_adapter_folder="linear_spec_lora",
)
