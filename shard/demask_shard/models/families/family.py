from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any, NamedTuple

from demask_shard.models.config import ModelConfig
from demask_shard.models.loading.config_reader import ConfigReader
from demask_shard.models.loading.layout import Layout
from demask_shard.models.specs import LayerSpec, uniform_layers


class KnownToken(NamedTuple):
    """A control token that a family's files do not always name."""

    spelling: str | None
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
    other_loops: tuple[str, ...] = ()  # A request may choose one of these instead.
    own_rules: tuple[str, ...] = ()  # the rules that it has besides those of its loop
    # Whether a position is scored by the row before it, even where attention is not causal.
    shifted: bool = False
    mask: KnownToken | None  # None if the family has no mask
    stops: tuple[KnownToken, ...]
    published_vocab_size: int | None = None
    # The key of config.json that may hold the block length that it was trained with.
    block_length_key: str | None = None
    fixed_block_length: bool = False  # whether no other length than that can run
    # A pattern whose group finds, in a model's name, the block length that it was trained with.
    block_length_in_name: str | None = None
    describe_layers: Callable[[ModelConfig], list[LayerSpec]] = uniform_layers
    # It reads the decoding settings that generation_config.json recommends.
    read_defaults: Callable[[ConfigReader], dict[str, Any]] = lambda _: {}
    draft_adapter_folder: str | None = None
    # The class of transformers that builds its tokenizer, where its files name one of their own.
    tokenizer_class: str | None = None
