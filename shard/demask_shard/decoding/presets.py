"""The settings that each model's authors recommend. A checkpoint's files do not tell which version it is."""

import re
from dataclasses import dataclass

from demask_common.errors import StartupError
from demask_common.settings import Settings


@dataclass(frozen=True)
class Preset:
    name: str
    family: str
    settings: Settings
    model_names: str | None = None  # a pattern; the first preset of the family that matches is its default


PRESETS = [
    Preset("llada2.0", "llada2", Settings(threshold=0.9), ""),
]


def choose_preset(name: str | None, family: str, model_name: str) -> Preset:
    """The preset of that name, else the one that the model's name suggests, else the family's."""
    presets = [preset for preset in PRESETS if preset.family == family]
    for preset in presets:
        suggested = preset.model_names is not None and re.search(preset.model_names, model_name, re.IGNORECASE)
        if preset.name == name or (name is None and suggested):
            return preset
    raise StartupError(f"--preset must be one of {', '.join(p.name for p in presets)} for this model, not {name!r}")
