"""What some rules and loops need to know of a row's distribution, worked out across ranks."""

import torch
from torch import Tensor

from demask_shard.kernels.tempering import Tempering
from demask_shard.models.layers.backend import Backend
from demask_shard.step.controls import RULED_OUT


class Measurer:
    """Its logits are [R, V], for this rank's token ids. Ids and results are [R], on every rank."""

    def __init__(self, token_ids: range, backend: Backend) -> None:
        self._token_ids = token_ids
        self._kernels = backend.kernels
        self._group = backend.group

    def entropy(self, logits: Tensor, tempering: Tempering | None = None) -> tuple[Tensor, Tensor]:
        """The logsumexp and the entropy of each row."""
        own = self._kernels.entropy(logits, tempering)
        log_norms, entropies = self._group.all_gather(own).unbind(2)
        log_norm, entropy = log_norms[:, 0], entropies[:, 0]
        # The slices are merged one by one, so that no sum's order depends on the number of rows.
        for rank in range(1, self._group.size):
            merged_norm = torch.logaddexp(log_norm, log_norms[:, rank])
            earlier = _share_of_entropy(log_norm - merged_norm, entropy)
            entropy = earlier + _share_of_entropy(
                log_norms[:, rank] - merged_norm, entropies[:, rank]
            )
            log_norm = merged_norm
        return log_norm, entropy

    def logits_at(self, logits: Tensor, token_ids: Tensor) -> Tensor:
        columns, is_here = self._columns_of(token_ids)
        # One rank has each logit, and the others add zeros to it.
        return self._group.all_reduce(logits.gather(1, columns).where(is_here, 0))[:, 0]

    def rule_out(self, logits: Tensor, token_ids: Tensor) -> None:
        """Takes one token out of each row, in place."""
        columns, is_here = self._columns_of(token_ids)
        logits.scatter_(1, columns, logits.gather(1, columns).masked_fill(is_here, RULED_OUT))

    def _columns_of(self, token_ids: Tensor) -> tuple[Tensor, Tensor]:
        """Valid [R, 1] columns, and whether each is that token's. A row of NaN may have any id."""
        columns = token_ids.long()[:, None] - self._token_ids.start
        valid_columns = columns.clamp(0, len(self._token_ids) - 1)
        return valid_columns, columns == valid_columns


def _share_of_entropy(log_probability: Tensor, entropy: Tensor) -> Tensor:
    """What a slice of the vocabulary with this probability and inner entropy adds to the whole."""
    return log_probability.exp() * (entropy - log_probability)
