"""The weights that end a layer of DiffusionGemma."""

from typing import NamedTuple

from torch import Tensor


class LayerEndWeights(NamedTuple):
    dense_norm: Tensor  # [D] for the dense feed-forward's output
    experts_norm: Tensor  # [D] for the experts' output
    sum_norm: Tensor  # [D] for the sum of those two
    # Both are [1]. A token's new state is multiplied by the one for its mode.
    encoder_scalar: Tensor
    decoder_scalar: Tensor
