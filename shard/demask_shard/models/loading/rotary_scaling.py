"""Reads a config's rotary scaling, with the defaults that transformers gives it."""

import math

from demask_common.errors import StartupError
from demask_shard.models.config import ModelConfig, RotaryScaling
from demask_shard.models.loading.config_reader import ConfigReader


def read_rotary_scaling(config: ConfigReader, model: ModelConfig) -> RotaryScaling | None:
    key = "rope_scaling" if "rope_scaling" in config else "rope_parameters"
    if key not in config:
        return None
    rope = config.section(key)
    # Only rope_parameters may go without a type, since it also holds the unscaled settings.
    unnamed = "default" if key == "rope_parameters" else None
    rope_type = rope.get(
        "type" if "type" in rope and "rope_type" not in rope else "rope_type", str, unnamed
    )
    if rope_type == "default":
        return None
    if rope_type == "linear":
        return RotaryScaling(rope_type, rope.positive("factor"))

    # The top level's value comes first, as in transformers.
    holder = config if "original_max_position_embeddings" in config else rope
    original_positions = holder.count("original_max_position_embeddings", model.max_positions)
    if rope_type == "llama3":
        return _read_llama3(rope, original_positions)
    if rope_type == "yarn":
        if model.rope_theta <= 1:
            raise StartupError("config.json: yarn needs a rope_theta above 1")
        return _read_yarn(rope, original_positions)
    raise StartupError(
        f"config.json: {key} of type {rope_type!r} is not supported, only linear, llama3 and yarn"
    )


def _read_llama3(rope: ConfigReader, original_positions: int) -> RotaryScaling:
    slow_turns = rope.positive("low_freq_factor")
    fast_turns = rope.positive("high_freq_factor")
    if fast_turns <= slow_turns:
        raise StartupError("config.json: high_freq_factor must be above low_freq_factor")
    return RotaryScaling(
        "llama3", rope.positive("factor"), original_positions, slow_turns, fast_turns
    )


def _read_yarn(rope: ConfigReader, original_positions: int) -> RotaryScaling:
    factor = rope.positive("factor")

    def magnitude(mscale: float) -> float:
        return 0.1 * mscale * math.log(max(factor, 1)) + 1

    mscale = rope.get("mscale", float, 0.0)
    mscale_all_dim = rope.get("mscale_all_dim", float, 0.0)
    if mscale and mscale_all_dim:
        usual_attention_factor = magnitude(mscale) / magnitude(mscale_all_dim)
    else:
        usual_attention_factor = magnitude(1)
    return RotaryScaling(
        "yarn",
        factor,
        original_positions,
        slow_turns=rope.positive("beta_slow", 1.0),
        fast_turns=rope.positive("beta_fast", 32.0),
        truncate=rope.get("truncate", bool, True),
        attention_factor=rope.positive("attention_factor", usual_attention_factor),
    )
