"""The settings that each model's authors recommend.

A checkpoint's files do not tell which version it is.
"""

import re
from dataclasses import dataclass, replace

from demask_common.errors import StartupError
from demask_common.settings import Settings


@dataclass(frozen=True)
class Preset:
    name: str
    family: str
    settings: Settings
    # A pattern for models' names. The first preset of the family that matches is its default.
    model_names: str | None = None


ANY_NAME = ""
LLADA_MOE = Settings(
    block_length=64, cache="dual", prefix_look=16, after_look=16, warmup_steps=4, cont_weight=0.3
)
# With these, one block holds an answer of up to 1,024 tokens, and a step fills about one mask.
DREAM = Settings(rule="scheduled", block_length=1024, steps=1024, cache="none")
PRESETS = [
    Preset(
        "dmax-math", "llada2", Settings(rule="soft", threshold=0.5), model_names=r"\bdmax.*math"
    ),
    Preset(
        "dmax-coder", "llada2", Settings(rule="soft", threshold=0.65), model_names=r"\bdmax.*code"
    ),
    Preset("dmax", "llada2", Settings(rule="soft", threshold=0.0), model_names=r"\bdmax"),
    Preset(
        "llada2.1-quality",
        "llada2",
        Settings(rule="joint", threshold=0.7, edit_threshold=0.5),
        model_names=r"llada-?2[.-]1(?![\db])",
    ),
    Preset("llada2.1-speed", "llada2", Settings(rule="joint", threshold=0.5, edit_threshold=0.0)),
    Preset("llada2.0", "llada2", Settings(threshold=0.9), model_names=ANY_NAME),
    Preset("llada2.0-quality", "llada2", Settings(threshold=0.95)),
    Preset("llada-moe", "llada_moe", replace(LLADA_MOE, threshold=0.8), model_names=ANY_NAME),
    Preset("llada-moe-credit", "llada_moe", replace(LLADA_MOE, rule="credit", threshold=0.8)),
    Preset(
        "llada-moe-hierarchy",
        "llada_moe",
        replace(LLADA_MOE, rule="hierarchy", threshold=0.92, low_threshold=0.62),
    ),
    Preset("llada", "llada", Settings(threshold=0.9, cache="prefix"), model_names=ANY_NAME),
    Preset("sdar", "sdar", Settings(threshold=0.9, block_length=4), model_names=ANY_NAME),
    Preset("sdar-moe", "sdar_moe", Settings(threshold=0.9, block_length=4), model_names=ANY_NAME),
    Preset("llada2.2", "llada2_2", Settings(rule="indel", threshold=0.5), model_names=ANY_NAME),
    Preset("diffusiongemma", "gemma", Settings(temperature=1.0), model_names=ANY_NAME),
    Preset("nemotron", "nemotron", Settings(loop="seeded", threshold=0.9), model_names=ANY_NAME),
    Preset("nemotron-speculative", "nemotron", Settings(loop="speculative", threshold=0.0)),
    Preset("diffucoder", "dream", replace(DREAM, schedule_eps=1e-12), model_names=r"diffucoder"),
    Preset("dream", "dream", DREAM, model_names=ANY_NAME),
    Preset("dream-speed", "dream", Settings(threshold=0.9, cache="prefix")),
    Preset("fast-dllm", "fast_dllm", Settings(threshold=0.9), model_names=ANY_NAME),
    Preset("llama", "llama", Settings(block_length=8), model_names=ANY_NAME),
]


def choose_preset(name: str | None, family: str, model_name: str) -> Preset:
    """The preset of that name, else the one that the model's name suggests, else the family's."""
    presets = [preset for preset in PRESETS if preset.family == family]
    model_name = model_name.rpartition("/")[2].replace("_", "-")
    for preset in presets:
        pattern = preset.model_names
        suggested = pattern is not None and re.search(pattern, model_name, re.IGNORECASE)
        if preset.name == name or (name is None and suggested):
            return preset
    names = ", ".join(preset.name for preset in presets)
    raise StartupError(f"--preset must be one of {names} for this model, not {name!r}")
