from torch import Tensor

from demask_shard.kernels.batch import TokenBatch
from demask_shard.kernels.weights import WeightFormat
from demask_shard.models.layers.backend import Backend
from demask_shard.models.layers.linear import Linear, Matrix
from demask_shard.models.loading.layout import FfnLayout, MoeLayout
from demask_shard.models.loading.weights import WeightCopy, stacked
from demask_shard.models.specs import FeedForwardSpec
from demask_shard.parallel.split import as_slice


class FeedForward:
    """This rank's channels of a gated feed-forward. Its output is a partial sum."""

    def __init__(
        self, spec: FeedForwardSpec, hidden_size: int, backend: Backend, format: WeightFormat
    ) -> None:
        self._kernels = backend.kernels
        self._activation = spec.activation
        self._channels = backend.split.share(spec.width, "feed-forward width")
        width = len(self._channels)
        self.gate_up = Matrix(backend.empty_weight(2 * width, hidden_size, format=format))
        self.down = Linear(backend.empty_weight(hidden_size, width, format=format), backend.kernels)

    def __call__(self, x: Tensor, batch: TokenBatch) -> Tensor:
        hidden = self._kernels.gated_linear(x, self.gate_up.for_rows(len(x)), self._activation)
        return self.down(hidden, batch)

    def weight_copies(self, layout: FfnLayout | MoeLayout) -> list[WeightCopy]:
        assert isinstance(layout, FfnLayout)
        own = layout.channels(as_slice(self._channels))
        return [
            *stacked(self.gate_up.weight, own.gate, own.up),
            WeightCopy(self.down.weight, own.down),
        ]
