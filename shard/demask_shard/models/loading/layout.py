"""Where a checkpoint keeps each weight of the transformer.

A weight of shape [out, in] maps x to x·Wᵀ.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from demask_shard.models.config import ModelConfig


@dataclass(frozen=True)
class Stored:
    """A tensor in a checkpoint, or a rectangular part of one."""

    name: str
    full_shape: tuple[int, ...]
    index: tuple[int | range, ...]  # one entry per axis; an int drops its axis

    @classmethod
    def whole(cls, name: str, *shape: int) -> "Stored":
        return cls(name, shape, tuple(range(size) for size in shape))

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(axis) for axis in self.index if isinstance(axis, range))

    @property
    def slices(self) -> tuple[int | slice, ...]:
        return tuple(
            slice(axis.start, axis.stop) if isinstance(axis, range) else axis for axis in self.index
        )

    @cached_property
    def rows(self) -> range:
        """The tensor's rows that it touches, counted over all axes but the last."""
        assert len(self.shape) <= 2 and isinstance(self.index[-1], range)
        first = last = 0
        for axis, size in zip(self.index[:-1], self.full_shape, strict=False):
            taken = axis if isinstance(axis, range) else range(axis, axis + 1)
            first = first * size + taken[0]
            last = last * size + taken[-1]
        rows = range(first, last + 1)
        assert len(rows) == math.prod(self.shape[:-1]), "its rows must be neighbours"
        return rows

    def __getitem__(self, key: int | slice | tuple[int | slice, ...]) -> "Stored":
        """Narrows it as a tensor would be."""
        keys = iter(key if isinstance(key, tuple) else (key,))
        index = tuple(
            axis[next(keys, slice(None))] if isinstance(axis, range) else axis
            for axis in self.index
        )
        return replace(self, index=index)


class FfnLayout(NamedTuple):
    gate: Stored
    up: Stored
    down: Stored

    @classmethod
    def under(cls, prefix: str, hidden_size: int, width: int) -> "FfnLayout":
        """The usual names."""
        return cls(
            Stored.whole(f"{prefix}.gate_proj.weight", width, hidden_size),
            Stored.whole(f"{prefix}.up_proj.weight", width, hidden_size),
            Stored.whole(f"{prefix}.down_proj.weight", hidden_size, width),
        )

    def channels(self, part: slice) -> "FfnLayout":
        """The feed-forward made of some hidden channels.

        The outputs of all such parts add up to the whole's.
        """
        return FfnLayout(self.gate[part], self.up[part], self.down[:, part])


class MoeLayout(NamedTuple):
    router: Stored
    experts: tuple[FfnLayout, ...]
    bias: Stored | None = None
    shared: FfnLayout | None = None
    gains: Stored | None = None


class AttentionLayout(NamedTuple):
    query: Stored
    key: Stored
    value: Stored
    output: Stored
    qk_norm: tuple[Stored, Stored] | None
    qkv_bias: tuple[Stored, Stored, Stored] | None = None


class GemmaLayerLayout(NamedTuple):
    """What a layer of DiffusionGemma has besides what other models' layers have."""

    experts: MoeLayout
    attention_output_norm: Stored
    dense_output_norm: Stored
    router_norm: Stored
    experts_input_norm: Stored
    experts_output_norm: Stored
    output_norm: Stored
    encoder_scalar: Stored
    decoder_scalar: Stored


class ConditioningLayout(NamedTuple):
    norm: Stored
    mlp: FfnLayout


class LayerLayout(NamedTuple):
    attention_norm: Stored
    attention: AttentionLayout
    mlp_norm: Stored
    mlp: FfnLayout | MoeLayout
    gemma: GemmaLayerLayout | None = None


class Layout(NamedTuple):
    embedding: Stored
    layers: tuple[LayerLayout, ...]
    final_norm: Stored
    head: Stored
    conditioning: ConditioningLayout | None = None
    # Tensors whose names begin like these play no part in text, and are not read.
    skipped: tuple[str, ...] = ()

    @classmethod
    def around(
        cls, layers: list[LayerLayout], config: ModelConfig, embedding: str, norm: str, head: str
    ) -> "Layout":
        table = Stored.whole(embedding, config.vocab_size, config.hidden_size)
        head_table = table if config.tied_head else replace(table, name=head)
        return cls(table, tuple(layers), Stored.whole(norm, config.hidden_size), head_table)

    def weights(self) -> list[Stored]:
        """Each weight once, in an order that does not depend on how the checkpoint stores them.

        The order is part of a model's fingerprint.
        """
        return list(dict.fromkeys(_leaves(self)))

    def names_in_layer(self, number: int) -> set[str]:
        return {stored.name for stored in _leaves(self.layers[number])}

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor that the checkpoint must hold."""
        return {stored.name: stored.full_shape for stored in _leaves(self)}


def _leaves(node: object) -> Iterator[Stored]:
    if isinstance(node, Stored):
        yield node
    elif isinstance(node, tuple):
        for child in node:
            yield from _leaves(child)
