from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import NamedTuple

from demask_shard.models.config import ModelConfig
from demask_shard.models.loading.config_reader import ConfigReader
from demask_shard.models.loading.layout import Layout
from demask_shard.models.specs import LayerSpec, uniform_layers


class KnownToken(NamedTuple):
    """A control token that a family's files do not always name."""

    spelling: str
    published_id: int | None = None  # trusted only where the vocabulary has the published size


@dataclass(frozen=True, kw_only=True)
class Family:
    """All that sets one kind of checkpoint apart."""

    name: str
    recognizes: Callable[[ConfigReader], bool]
    read_config: Callable[[ConfigReader], ModelConfig]
    # It is given the checkpoint's tensor names.
    layout: Callable[[ModelConfig, Container[str]], Layout]
    loop: str
    mask: KnownToken | None  # None if the family has no mask
    stops: tuple[KnownToken, ...]
    published_vocab_size: int | None = None
    # A pattern whose group finds, in a model's name, the block length that it was trained with.
    block_length_in_name: str | None = None
    describe_layers: Callable[[ModelConfig], list[LayerSpec]] = uniform_layers
