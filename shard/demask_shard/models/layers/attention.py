from typing import NamedTuple

import torch
from torch import Tensor

from demask_shard.kernels.batch import AttentionWork, TokenBatch
from demask_shard.kernels.weights import Weight
from demask_shard.models.layers.backend import Backend
from demask_shard.models.layers.lanes import own_lane, within_lane
from demask_shard.models.layers.linear import Adapter, Linear
from demask_shard.models.layers.rotary import PositionTables
from demask_shard.models.loading.draft_adapter import LowRank
from demask_shard.models.loading.layout import AttentionLayout
from demask_shard.models.loading.weights import WeightCopy, stacked
from demask_shard.models.specs import AttentionSpec
from demask_shard.parallel.split import as_slice


class AttentionPlan(NamedTuple):
    """The tokens that this rank attends for, and how that work is divided."""

    batch: TokenBatch
    work: AttentionWork


class Attention:
    """This rank's heads. Its output is a partial sum, which the ranks must add up."""

    def __init__(
        self,
        spec: AttentionSpec,
        hidden_size: int,
        eps: float,
        tables: PositionTables,
        backend: Backend,
    ) -> None:
        self.spec = spec
        self._eps = eps
        self._tables = tables
        self._score_scale = spec.score_scale or spec.head_dim**-0.5
        self._kernels = backend.kernels
        self._split = backend.split
        self._dtype = backend.dtype
        self._kv_heads = backend.split.kv_heads(spec.kv_heads)
        self._heads = backend.split.heads(spec.heads)

        query_width = len(self._heads) * spec.head_dim
        kv_width = len(self._kv_heads) * spec.head_dim
        qkv_width = query_width + 2 * kv_width
        qkv = backend.empty_weight(qkv_width, hidden_size, format=backend.dense_format)
        output = backend.empty_weight(hidden_size, query_width, format=backend.dense_format)
        self.qkv = Linear(qkv, backend.kernels)
        self.output = Linear(output, backend.kernels)
        if spec.qkv_bias:
            self.qkv.bias = backend.empty(qkv_width)
        # The weights of the norms of queries and keys, and ones for any norm of values.
        self.head_norms = None
        if spec.qk_norm:
            self.head_norms = backend.empty(3 if spec.value_norm else 2, spec.head_dim).fill_(1)

    def kv_shape(self, slots: int) -> tuple[int, ...]:
        return (2, slots, len(self._kv_heads), self.spec.head_dim)

    def plan(self, batch: TokenBatch, kv: Tensor) -> AttentionPlan:
        """Divides a step's work, for this layer and all others of the same spec."""
        if self._split.attention_groups > 1:
            lane = own_lane(self._split, len(batch.slots))
            batch = within_lane(batch, lane, own_slots=kv.shape[1])
        work = self._kernels.plan_attention(batch, len(self._heads), kv)
        return AttentionPlan(batch, work)

    def __call__(self, x: Tensor, kv: Tensor, plan: AttentionPlan) -> Tensor:
        if self._split.attention_groups == 1:
            return self._attend(x, kv, plan)
        # The other lanes stay zero, so the usual all-reduce also brings the lanes together.
        lane = own_lane(self._split, len(x))
        output = torch.zeros_like(x)
        output[lane] = self._attend(x[lane], kv, plan)
        return output

    def _attend(self, x: Tensor, kv: Tensor, plan: AttentionPlan) -> Tensor:
        batch, work = plan
        # One name serves all three tensors, so that each is freed as soon as the next exists.
        heads = self.qkv(x, batch).unflatten(1, (-1, self.spec.head_dim))
        heads = self._kernels.rotate_and_store(
            heads, self.head_norms, self._eps, self._tables.rotary, kv, batch
        )
        if self._tables.query_scales is not None:
            heads *= self._tables.query_scales.index_select(0, batch.positions)[:, None, None]
        heads = self._kernels.attend(heads, kv, batch, work, self._score_scale)
        return self.output(heads.flatten(1), batch)

    def weight_copies(self, layout: AttentionLayout) -> list[WeightCopy]:
        heads = as_slice(self._heads, self.spec.head_dim)
        kv_heads = as_slice(self._kv_heads, self.spec.head_dim)
        copies = stacked(
            self.qkv.weight, layout.query[heads], layout.key[kv_heads], layout.value[kv_heads]
        )
        copies.append(WeightCopy(self.output.weight, layout.output[:, heads]))
        if self.head_norms is not None and layout.qk_norm:
            copies += stacked(Weight(self.head_norms.flatten()), *layout.qk_norm)
        if self.qkv.bias is not None and layout.qkv_bias:
            query, key, value = layout.qkv_bias
            copies += stacked(Weight(self.qkv.bias), query[heads], key[kv_heads], value[kv_heads])
        return copies

    def adapt_output(self, addition: LowRank) -> None:
        """Gives the output projection an adapter, of which this rank keeps its heads' inputs."""
        own_down = addition.down[:, as_slice(self._heads, self.spec.head_dim)]
        device = self.output.weight.values.device
        down, up = (
            Weight(matrix.to(device, self._dtype).contiguous())
            for matrix in (own_down, addition.up)
        )
        self.output.adapter = Adapter(down, up)
