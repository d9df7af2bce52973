import torch
from torch import Tensor

from demask_shard.kernels.batch import TokenBatch
from demask_shard.kernels.experts import ExpertOutputs, RoutingRule
from demask_shard.kernels.weights import Weight, WeightFormat
from demask_shard.models.config import MoeConfig
from demask_shard.models.layers.backend import Backend
from demask_shard.models.layers.feed_forward import FeedForward
from demask_shard.models.loading.layout import FfnLayout, MoeLayout
from demask_shard.models.loading.weights import WeightCopy, stacked
from demask_shard.models.specs import FeedForwardSpec
from demask_shard.parallel.split import as_slice


class Experts:
    """The router, and this rank's channels of the experts that its group holds.

    Its output is a partial sum.
    """

    def __init__(
        self, spec: MoeConfig, hidden_size: int, backend: Backend, softmax_temperature: float = 1.0
    ) -> None:
        split = backend.split
        self._spec = spec
        self._backend = backend
        self._kernels = backend.kernels
        self.shared = _spread_shared_experts(spec, hidden_size, backend)
        # Otherwise they run with the routed experts of one group, so that they count once.
        holds_shared = self.shared is None and split.is_in_last_expert_group
        self.routing_rule = RoutingRule(
            top_k=spec.top_k,
            sigmoid=spec.sigmoid,
            groups=spec.groups,
            top_groups=spec.top_groups,
            normalize=spec.normalize,
            scale=spec.scale,
            num_shared=spec.num_shared if holds_shared else 0,
            held=split.experts(spec.num_experts),
            pool_size=spec.pool.size if spec.pool else 0,
            pool_tokens=spec.pool.block_length if spec.pool else 0,
            softmax_temperature=softmax_temperature,
        )
        self._channels = split.expert_channels(spec.expert_size)
        self.count = len(self.routing_rule.held) + self.routing_rule.num_shared

        width = len(self._channels)
        self.router = backend.empty_weight(spec.num_experts, hidden_size)
        self.bias = torch.zeros(spec.num_experts, dtype=torch.float32, device=backend.device)
        self.gains = torch.ones_like(self.bias) if spec.gains else None
        self.gate_up = backend.empty_weight(
            self.count, 2 * width, hidden_size, format=backend.expert_format
        )
        self.down = backend.empty_weight(
            self.count, hidden_size, width, format=backend.expert_format
        )

    def __call__(
        self, x: Tensor, batch: TokenBatch, token_counts: Tensor
    ) -> Tensor | ExpertOutputs:
        """Counts each expert's tokens in the zeroed `token_counts`."""
        return self.run(x, self.router_logits(x), batch, token_counts)

    def router_logits(self, x: Tensor) -> Tensor:
        return self._kernels.linear_float32(x, self.router)

    def run(
        self, x: Tensor, logits: Tensor, batch: TokenBatch, token_counts: Tensor
    ) -> Tensor | ExpertOutputs:
        """For a model whose router sees another input than its experts do."""
        counts = token_counts[: self.count]
        routing = self._kernels.route(
            logits, self.bias, self.routing_rule, batch.slots, counts, self.gains
        )
        outputs = self._kernels.run_experts(
            x, self.gate_up, self.down, routing, self._spec.activation
        )
        if self.shared is None:
            return outputs
        return self._kernels.sum_experts(outputs) + self.shared(x, batch)

    def replace_unpacked(self) -> None:
        """Undoes `replace_badly_packed`, so that other weights get their own chance."""
        packed = WeightFormat.PACKED
        if self.gate_up.format is not packed:
            self.gate_up = self._backend.empty_weight(*self.gate_up.shape, format=packed)
        if self.down.format is not packed:
            self.down = self._backend.empty_weight(*self.down.shape, format=packed)

    def replace_badly_packed(self) -> int:
        """Replaces matrices that packing moved too far with empty plain ones, and counts them."""
        bad_gate_up, bad_down = self.gate_up.is_badly_packed(), self.down.is_badly_packed()
        if bad_gate_up:
            self.gate_up = self._backend.empty_weight(*self.gate_up.shape)
        if bad_down:
            self.down = self._backend.empty_weight(*self.down.shape)
        return bad_gate_up + bad_down

    def weight_copies(self, layout: FfnLayout | MoeLayout) -> list[WeightCopy]:
        assert isinstance(layout, MoeLayout)
        copies = [WeightCopy(self.router, layout.router)]
        if layout.bias:
            copies.append(WeightCopy(Weight(self.bias), layout.bias))
        if self.gains is not None and layout.gains:
            copies.append(WeightCopy(Weight(self.gains), layout.gains))

        experts = [layout.experts[number] for number in self.routing_rule.held]
        if layout.shared and self.shared:
            copies += self.shared.weight_copies(layout.shared)
        elif layout.shared:
            size = self._spec.expert_size
            for number in range(self.routing_rule.num_shared):
                experts.append(layout.shared.channels(slice(number * size, (number + 1) * size)))
        for index, expert in enumerate(experts):
            own = expert.channels(as_slice(self._channels))
            copies += stacked(self.gate_up.select(index), own.gate, own.up)
            copies.append(WeightCopy(self.down.select(index), own.down))
        return copies


def _spread_shared_experts(
    spec: MoeConfig, hidden_size: int, backend: Backend
) -> FeedForward | None:
    """Under expert parallelism, the shared experts become a dense layer that all ranks split.

    Every token takes them, so the one group that held them would be the slowest.
    """
    split, width = backend.split, spec.num_shared * spec.expert_size
    if not (width and split.expert_groups > 1 and width % split.ranks == 0):
        return None
    is_fp8 = backend.expert_format is WeightFormat.FP8_ROWS
    format = WeightFormat.FP8_ROWS if is_fp8 else WeightFormat.PLAIN
    return FeedForward(FeedForwardSpec(width, spec.activation), hidden_size, backend, format)
