"""The head, and the reduction of each row's logits to a Summary."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from demask_shard.kernels.tempering import Tempering
from demask_shard.models.layers.backend import Backend
from demask_shard.models.layers.embedding import TokenTables
from demask_shard.sampling.measures import Measurer
from demask_shard.sampling.needs import ControlColumns, Need, RowChunk
from demask_shard.step.controls import DETAILS_WIDTH, MEASURED, RANKED, RULED_OUT
from demask_shard.step.rows import COLUMN, SUMMARY_WIDTH, Rows


class DeviceRows(NamedTuple):
    """The columns of GroupedRows, on the device."""

    rows: Rows[Tensor]
    bitmasks: Tensor | None
    controls: ControlColumns[Tensor] | None


class Sampler:
    """Each rank reduces its own slice of the vocabulary.

    Ranks exchange summaries. Only cut-offs and details need a row's logits in one place.
    """

    def __init__(self, tables: TokenTables, kept: Tensor | None, backend: Backend) -> None:
        """`kept` is the cache's [slots, D] store of expected embeddings, if it has one."""
        self._tables = tables
        self._kept = kept
        self._kernels = backend.kernels
        self._group = backend.group
        self._measurer = Measurer(tables.token_ids, backend)
        self.has_fused_head = (
            backend.kernels.fuses_head(tables.head.weight) and not tables.logit_cap
        )

    def summarize(self, states: Tensor, wave: DeviceRows, chunks: list[RowChunk]) -> Tensor:
        """A wave's summaries and any details, from the [T, D] final states of the step."""
        parts = [self._summarize_chunk(states, wave, chunk) for chunk in chunks]
        if len(parts) == 1:
            return parts[0]
        if any(part.shape[1] > SUMMARY_WIDTH for part in parts):
            parts = [_padded(part, SUMMARY_WIDTH + DETAILS_WIDTH) for part in parts]
        return torch.cat(parts)

    def _summarize_chunk(self, states: Tensor, wave: DeviceRows, chunk: RowChunk) -> Tensor:
        kernels, tables, need = self._kernels, self._tables, chunk.need
        rows: Rows[Tensor] = Rows._make(column[chunk.rows] for column in wave.rows)
        states = states.index_select(0, rows.tokens)
        head = tables.head.for_rows(len(states))
        if need is Need.GREEDY and not tables.logit_cap:
            first_id = tables.token_ids.start
            own = kernels.summarize_greedily(states, head, first_id, tables.mask_id)
            return self._merge_ranks(own)

        logits = kernels.linear_float32(states, head)
        if tables.logit_cap:
            kernels.cap_logits(logits, tables.logit_cap)
        summaries = self._summarize_logits(logits, rows)
        if need in (Need.GREEDY, Need.LOGITS):
            return summaries
        return self._refine(summaries, logits, rows, wave, chunk)

    def _refine(
        self,
        summaries: Tensor,
        logits: Tensor,
        rows: Rows[Tensor],
        wave: DeviceRows,
        chunk: RowChunk,
    ) -> Tensor:
        """Takes the summaries of the model's own logits, and meets the chunk's further needs."""
        need = chunk.need
        log_norm = summaries[:, COLUMN.log_norm, None]
        changed = logits.clone() if need.copies_logits else logits
        if need & (Need.ADJUSTMENTS | Need.BITMASK):
            self._change_logits(changed, wave, chunk)
            summaries = self._summarize_logits(changed, rows)
            if Need.ADJUSTMENTS not in need:
                # A token's log-probability stays the model's own.
                summaries[:, COLUMN.log_norm, None] = log_norm
        cut_offs = None
        if Need.CUT_OFFS in need:
            assert wave.controls
            cut_offs = wave.controls.cut_offs[chunk.rows]
            self._cut(summaries, changed, rows, cut_offs)
        details = summaries[:, :0]
        if Need.DETAILS in need:
            details = _details(self._whole_vocabulary(logits), log_norm, summaries)

        measured = tempering = None
        if Need.RUNNERS_UP in need:
            token_ids = self._runners_up(changed, summaries, rows, cut_offs)
            logprobs = [self._measurer.logits_at(logits, ids) - log_norm[:, 0] for ids in token_ids]
            measured = torch.stack([*token_ids, *logprobs], dim=1)
        elif Need.MARGIN in need:
            measured = self._margins(changed, summaries, rows)[:, None]
        elif Need.ENTROPY in need:
            measured = self._measurer.entropy(changed)[1][:, None]
        elif Need.TEMPERED_ENTROPY in need:
            logits = changed
            tempering = Tempering(summaries[:, COLUMN.greedy_logit].contiguous(), rows.temperatures)
            tempered_norm, entropy = self._measurer.entropy(logits, tempering)
            log_norm, measured = tempered_norm[:, None], entropy[:, None]
        if measured is not None:
            details = _padded(torch.cat([_padded(details, MEASURED), measured], 1), DETAILS_WIDTH)

        if Need.EXPECTED_EMBEDDING in need:
            assert self._kept is not None
            probabilities = self._kernels.probabilities(
                logits, tempering, log_norm[:, 0], self._kept.dtype
            )
            expected = self._kernels.expected_embeddings(probabilities, self._tables.embedding)
            self._kept[rows.keep_slots] = self._group.all_reduce(expected)
        return torch.cat([summaries, details], dim=1) if details.shape[1] else summaries

    def _runners_up(
        self, logits: Tensor, summaries: Tensor, rows: Rows[Tensor], cut_offs: Tensor | None
    ) -> list[Tensor]:
        """The ids of the next two candidates. It overwrites the logits."""
        token_ids = []
        for _ in range(2):
            self._measurer.rule_out(logits, summaries[:, COLUMN.candidate_id])
            summaries = self._summarize_logits(logits, rows)
            if cut_offs is not None:
                self._cut(summaries, logits, rows, cut_offs)
            token_ids.append(summaries[:, COLUMN.candidate_id])
        return token_ids

    def _margins(self, logits: Tensor, summaries: Tensor, rows: Rows[Tensor]) -> Tensor:
        """It overwrites the logits."""
        self._measurer.rule_out(logits, summaries[:, COLUMN.greedy_id])
        second = self._summarize_logits(logits, rows)[:, COLUMN.greedy_logit]
        log_norm = summaries[:, COLUMN.biased_log_norm]
        return (summaries[:, COLUMN.greedy_logit] - log_norm).exp() - (second - log_norm).exp()

    def _summarize_logits(self, logits: Tensor, rows: Rows[Tensor]) -> Tensor:
        first_id, mask_id = self._tables.token_ids.start, self._tables.mask_id
        return self._merge_ranks(self._kernels.summarize_logits(logits, rows, first_id, mask_id))

    def _change_logits(self, logits: Tensor, wave: DeviceRows, chunk: RowChunk) -> None:
        token_ids = self._tables.token_ids
        if Need.ADJUSTMENTS in chunk.need:
            assert wave.controls
            spans = wave.controls.spans[chunk.rows]
            self._kernels.adjust_logits(logits, spans, wave.controls.adjustments, token_ids.start)
        if Need.BITMASK in chunk.need:
            assert wave.bitmasks is not None
            first = chunk.rows.start - (len(wave.rows.tokens) - len(wave.bitmasks))
            _rule_out(logits, wave.bitmasks[first : first + len(logits)], token_ids)

    def _cut(self, summaries: Tensor, logits: Tensor, rows: Rows[Tensor], cut_offs: Tensor) -> None:
        """Replaces the candidates that the cut-offs do not keep.

        It may add the rows' biases to the logits. Rows that ask for a measure have none.
        """
        biased = self._whole_vocabulary(logits)
        amounts = rows.bias_amounts * (rows.bias_ids >= 0)
        biased.scatter_add_(1, rows.bias_ids.clamp(min=0).long(), amounts)
        self._kernels.cut_candidates(summaries, biased, rows, cut_offs, self._tables.mask_id)
        is_candidate = rows.bias_ids == summaries[:, COLUMN.candidate_id, None]
        bias = (amounts * is_candidate).sum(1)
        summaries[:, COLUMN.candidate_logit] = summaries[:, COLUMN.candidate_biased_logit] - bias

    def _whole_vocabulary(self, logits: Tensor) -> Tensor:
        return self._group.all_gather(logits).flatten(1)

    def _merge_ranks(self, summaries: Tensor) -> Tensor:
        if self._group.size == 1:
            return summaries
        return self._kernels.merge_summaries(self._group.all_gather(summaries))


def _padded(columns: Tensor, width: int) -> Tensor:
    return F.pad(columns, (0, width - columns.shape[1]))


def _details(logits: Tensor, log_norm: Tensor, summaries: Tensor) -> Tensor:
    """The details before any measure, from the model's own [R, V] logits and [R, 1] normalisers."""
    shifts = []
    for id_column, logit_column in (
        (COLUMN.greedy_id, COLUMN.greedy_logit),
        (COLUMN.candidate_id, COLUMN.candidate_logit),
    ):
        # A row of NaN has no valid id. It fails on the host, and must not fail here.
        token_ids = summaries[:, id_column, None].long().clamp(0, logits.shape[1] - 1)
        in_summary = summaries[:, logit_column, None] - summaries[:, COLUMN.log_norm, None]
        shifts.append((logits.gather(1, token_ids) - log_norm) - in_summary)
    top = logits.topk(RANKED)
    return torch.cat([*shifts, top.indices.float(), top.values - log_norm], dim=1)


def _rule_out(logits: Tensor, bitmasks: Tensor, token_ids: range) -> None:
    """Changes the [R, V] logits of those token ids in place, by [R, words] bitmasks."""
    bit_values = 1 << torch.arange(8, dtype=torch.uint8, device=logits.device)
    bits = (bitmasks.view(torch.uint8)[..., None] & bit_values).flatten(1)
    logits.masked_fill_(bits[:, token_ids.start : token_ids.stop] == 0, RULED_OUT)
