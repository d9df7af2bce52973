import torch.nn.functional as F
from torch import Tensor

from demask_shard.kernels.weights import Weight
from demask_shard.models.config import ModelConfig
from demask_shard.models.layers.backend import Backend
from demask_shard.models.layers.linear import Matrix
from demask_shard.models.loading.layout import Layout
from demask_shard.models.loading.weights import WeightCopy
from demask_shard.parallel.split import as_slice
from demask_shard.step.segments import NO_MASK


class TokenTables:
    """This rank's slice of the vocabulary, in the embedding and in the head."""

    def __init__(self, config: ModelConfig, mask_id: int | None, backend: Backend) -> None:
        self._group = backend.group
        self.mask_id = NO_MASK if mask_id is None else mask_id
        self.logit_cap = config.logit_cap
        self.token_ids = backend.split.share(config.vocab_size, "vocabulary size")
        shape = (len(self.token_ids), config.hidden_size)
        self.embedding = backend.empty(*shape)
        self.head = Matrix(Weight(self.embedding if config.tied_head else backend.empty(*shape)))
        self.mask_embedding = backend.empty(config.hidden_size).zero_()  # Every rank has a copy.

    def embed(self, token_ids: Tensor) -> Tensor:
        if self._group.size == 1:
            return F.embedding(token_ids, self.embedding)
        # One rank has each token's row, and the others add zeros to it.
        rows = token_ids - self.token_ids.start
        own_rows = rows.clamp(0, len(self.embedding) - 1)
        embedded = F.embedding(own_rows, self.embedding)
        return self._group.all_reduce(embedded.masked_fill_((rows != own_rows)[:, None], 0))

    def weight_copies(self, layout: Layout) -> list[WeightCopy]:
        own = as_slice(self.token_ids)
        copies = [WeightCopy(Weight(self.embedding), layout.embedding[own])]
        if self.head.weight.values is not self.embedding:
            copies.append(WeightCopy(self.head.weight, layout.head[own]))
        if self.mask_id != NO_MASK:
            copies.append(WeightCopy(Weight(self.mask_embedding), layout.embedding[self.mask_id]))
        return copies
