"""The head, and the reduction of each row's logits to a Summary."""

from torch import Tensor

from demask_shard.models.layers.backend import Backend
from demask_shard.models.layers.embedding import TokenTables
from demask_shard.sampling.needs import Need, RowChunk
from demask_shard.step.rows import COLUMN, Rows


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

    def summarize(self, states: Tensor, all_rows: Rows[Tensor], chunk: RowChunk) -> Tensor:
        """A chunk's [R, SUMMARY_WIDTH] summaries, from the [T, D] final states of the step."""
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
