"""Penalties and cut-offs."""

import math

import numpy as np
import torch
from torch import Tensor

from demask_shard.step.controls import Adjustments
from demask_shard.step.noise import gumbel
from demask_shard.step.rows import COLUMN, Rows


def adjust_logits(
    logits: Tensor, spans: Tensor, adjustments: Adjustments[Tensor], first_id: int
) -> None:
    """Changes [R, V] logits in place. [R, 2] spans say where each row's adjustments lie."""
    for row_logits, (start, end) in zip(logits, spans.tolist(), strict=True):
        columns = adjustments.token_ids[start:end].long() - first_id
        is_here = (columns >= 0) & (columns < len(row_logits))
        _, biases, divisors, penalties = (values[start:end][is_here] for values in adjustments)
        biased = row_logits[columns[is_here]] + biases
        scaled = torch.where(biased < 0, biased * divisors, biased / divisors)
        row_logits[columns[is_here]] = scaled - penalties


def cut_candidates(
    summaries: Tensor, biased: Tensor, rows: Rows[Tensor], cut_offs: Tensor, mask_id: int
) -> None:
    """Draws each candidate among the tokens that its row's [R, 3] cut-offs keep.

    `biased` are [R, V] logits of the whole vocabulary. The summaries get the new candidate's id,
    biased logit and score in place.
    """
    token_ids = torch.arange(biased.shape[1], device=biased.device)
    biased = biased.masked_fill(token_ids == mask_id, -math.inf)
    temperatures = rows.temperatures[:, None]
    noise = gumbel(rows.noise_keys.cpu().numpy(), np.arange(biased.shape[1]))
    scores = biased + temperatures * torch.from_numpy(noise).to(biased.device)
    is_kept = kept_tokens(biased, temperatures, cut_offs)
    score, candidate = scores.masked_fill(~is_kept, -math.inf).max(-1)
    summaries[:, COLUMN.candidate_id] = candidate
    summaries[:, COLUMN.candidate_biased_logit] = biased.gather(1, candidate[:, None])[:, 0]
    summaries[:, COLUMN.candidate_score] = score


def kept_tokens(logits: Tensor, temperatures: Tensor, cut_offs: Tensor) -> Tensor:
    """Marks them in [R, V] logits, at [R, 1] temperatures. Equal logits stay or go together."""
    top_k, top_p, min_p = cut_offs.split(1, dim=1)
    ranked = logits.sort(descending=True).values
    weights = ((ranked - ranked[:, :1]).double() / temperatures).exp()  # The likeliest has 1.

    kth_logit = ranked.gather(1, top_k.long().clamp(max=ranked.shape[1]) - 1)
    stays = ranked >= kth_logit
    weights *= stays
    weight_before = weights.cumsum(1) - weights
    stays &= (top_p == 1) | (weight_before < top_p * weights.sum(1, keepdim=True))
    stays &= weights >= min_p

    count = stays.sum(1, keepdim=True).clamp(min=1)
    return logits >= ranked.gather(1, count - 1)
