"""The parts of a model that can be held in FP8. All matrices of a part share one format.

Routers, the embedding, the head and DiffusionGemma's self-conditioning belong to no part.
"""

import enum
from collections.abc import Iterator

from demask_shard.models.loading.layout import FfnLayout, LayerLayout, Layout, MoeLayout, Stored


class Part(enum.StrEnum):
    EXPERTS = "experts"  # shared ones included
    DENSE_LAYERS = "dense layers"  # attention's projections, and dense feed-forwards


def parts_of(layout: Layout) -> list[Part]:
    return [part for part in Part if matrices_of(part, layout)]


def matrices_of(part: Part, layout: Layout) -> list[Stored]:
    of_layer = _expert_matrices if part is Part.EXPERTS else _dense_matrices
    return [matrix for layer in layout.layers for matrix in of_layer(layer)]


def _expert_matrices(layer: LayerLayout) -> Iterator[Stored]:
    moe = layer.gemma.experts if layer.gemma else layer.mlp
    if isinstance(moe, MoeLayout):
        for expert in moe.experts:
            yield from expert
        if moe.shared:
            yield from moe.shared


def _dense_matrices(layer: LayerLayout) -> Iterator[Stored]:
    attention = layer.attention
    yield from (attention.query, attention.key, attention.value, attention.output)
    if isinstance(layer.mlp, FfnLayout):
        yield from layer.mlp
