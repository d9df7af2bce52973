"""The head, and the reduction of each row's logits to a Summary."""

import torch
from torch import Tensor

from demask_shard.models.layers.backend import Backend
from demask_shard.models.layers.embedding import TokenTables
from demask_shard.sampling.needs import Need, RowChunk
from demask_shard.step.rows import COLUMN, Rows

# The logit of a token that a bitmask rules out. With minus infinity, a slice of the vocabulary that
# has no allowed token would get NaN for its normaliser.
RULED_OUT = -1e30


class Sampler:
    """Each rank reduces its own slice of the vocabulary.

    Ranks exchange summaries, and never logits.
    """

    def __init__(self, tables: TokenTables, kept: Tensor | None, backend: Backend) -> None:
        """`kept` is [slots, D], and receives the expected embeddings that rows ask for."""
        self._tables = tables
        self._kept = kept
        self._kernels = backend.kernels
        self._group = backend.group

    def summarize(
        self, states: Tensor, all_rows: Rows[Tensor], bitmasks: Tensor | None, chunk: RowChunk
    ) -> Tensor:
        """A chunk's [R, SUMMARY_WIDTH] summaries, from the [T, D] final states of the step.

        `bitmasks` belong to the last of `all_rows`.
        """
        kernels, tables = self._kernels, self._tables
        first_id = tables.token_ids.start
        rows: Rows[Tensor] = Rows._make(column[chunk.rows] for column in all_rows)
        states = states.index_select(0, rows.tokens)
        if chunk.need is Need.GREEDY:
            own = kernels.summarize_greedily(states, tables.head, first_id, tables.mask_id)
            return self._merge_ranks(own)

        logits = kernels.linear_float32(states, tables.head)
        own = kernels.summarize_logits(logits, rows, first_id, tables.mask_id)
        summaries = self._merge_ranks(own)
        if chunk.need is Need.BITMASK:
            assert bitmasks is not None
            first = chunk.rows.start - (len(all_rows.tokens) - len(bitmasks))
            _rule_out(logits, bitmasks[first : first + len(logits)], tables.token_ids)
            own = kernels.summarize_logits(logits, rows, first_id, tables.mask_id)
            of_allowed = self._merge_ranks(own)
            # A token's log-probability stays the model's own.
            of_allowed[:, COLUMN.log_norm] = summaries[:, COLUMN.log_norm]
            return of_allowed
        if chunk.need is Need.EXPECTED_EMBEDDING:
            assert self._kept is not None
            probabilities = logits.sub_(summaries[:, COLUMN.log_norm, None]).exp_().to(states.dtype)
            expected = kernels.expected_embeddings(probabilities, tables.embedding)
            self._kept[rows.keep_slots] = self._group.all_reduce(expected)
        return summaries

    def _merge_ranks(self, summaries: Tensor) -> Tensor:
        if self._group.size == 1:
            return summaries
        return self._kernels.merge_summaries(self._group.all_gather(summaries))


def _rule_out(logits: Tensor, bitmasks: Tensor, token_ids: range) -> None:
    """Changes the [R, V] logits of those token ids in place, by [R, words] bitmasks."""
    bit_values = 1 << torch.arange(8, dtype=torch.uint8, device=logits.device)
    bits = (bitmasks.view(torch.uint8)[..., None] & bit_values).flatten(1)
    logits.masked_fill_(bits[:, token_ids.start : token_ids.stop] == 0, RULED_OUT)
