"""The supported kinds of checkpoint. A new family is one file here and one entry in FAMILIES."""

from demask_common.errors import StartupError
from demask_shard.models.families import (
    dream,
    fast_dllm,
    gemma,
    llada,
    llada2,
    llada2_2,
    llada_moe,
    llama,
    nemotron,
    sdar,
    sdar_moe,
)
from demask_shard.models.families.family import Family
from demask_shard.models.loading.config_reader import ConfigReader

FAMILIES = [
    llada2.FAMILY,
    llada2_2.FAMILY,
    llada_moe.FAMILY,
    llada.FAMILY,
    sdar.FAMILY,
    sdar_moe.FAMILY,
    gemma.FAMILY,
    nemotron.FAMILY,
    dream.FAMILY,
    fast_dllm.FAMILY,
    llama.FAMILY,
]


def find_family(config: ConfigReader) -> Family:
    for family in FAMILIES:
        if family.recognizes(config):
            return family
    raise StartupError(
        f"config.json: this model (model_type {config.get('model_type', str)!r}) is not supported; "
        f"the families are {', '.join(family.name for family in FAMILIES)}"
    )
