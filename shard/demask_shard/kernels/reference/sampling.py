"""From logits to one Summary per row. A rank sees only the token ids from its `first_id` on."""

import math

import numpy as np
import torch
from torch import Tensor

from demask_shard.kernels.reference.logits import tempered
from demask_shard.kernels.reference.products import linear_float32
from demask_shard.kernels.tempering import Tempering
from demask_shard.kernels.weights import Weight
from demask_shard.step.noise import gumbel
from demask_shard.step.rows import COLUMN, Rows, Summary


def fuses_head(head: Weight) -> bool:
    """Whether `summarize_greedily` does without storing its rows' logits."""
    return False


def summarize_greedily(states: Tensor, head: Weight, first_id: int, mask_id: int) -> Tensor:
    """Summarises [R, D] states under the [V, D] head, for rows without a temperature or biases."""
    logits = linear_float32(states, head)
    log_norm = logits.logsumexp(-1)
    top, column = _without_mask(logits, first_id, mask_id).max(-1)
    summary = Summary(
        log_norm=log_norm,
        greedy_id=first_id + column,
        greedy_logit=top,
        greedy_score=top,
        biased_log_norm=log_norm,
        candidate_id=first_id + column,
        candidate_logit=top,
        candidate_biased_logit=top,
        candidate_score=top,
    )
    return torch.stack(summary, dim=1)


def summarize_logits(logits: Tensor, rows: Rows[Tensor], first_id: int, mask_id: int) -> Tensor:
    """Summarises float32 [R, V] logits."""
    width = logits.shape[1]
    bias_columns = rows.bias_ids.long() - first_id
    is_here = (bias_columns >= 0) & (bias_columns < width)
    biased = logits.scatter_add(1, bias_columns * is_here, rows.bias_amounts * is_here)

    scores = _without_mask(biased, first_id, mask_id)
    sampled = rows.temperatures > 0
    if sampled.any():
        noise_keys = rows.noise_keys[sampled].cpu().numpy()
        noise = gumbel(noise_keys, np.arange(first_id, first_id + width))
        temperatures = rows.temperatures[sampled, None]
        scores[sampled] += temperatures * torch.from_numpy(noise).to(logits.device)

    row = torch.arange(len(logits), device=logits.device)
    greedy_logit, greedy = _without_mask(logits, first_id, mask_id).max(-1)
    candidate_score, candidate = scores.max(-1)
    summary = Summary(
        log_norm=logits.logsumexp(-1),
        greedy_id=first_id + greedy,
        greedy_logit=greedy_logit,
        greedy_score=scores[row, greedy],
        biased_log_norm=biased.logsumexp(-1),
        candidate_id=first_id + candidate,
        candidate_logit=logits[row, candidate],
        candidate_biased_logit=biased[row, candidate],
        candidate_score=candidate_score,
    )
    return torch.stack(summary, dim=1)


def merge_summaries(slices: Tensor) -> Tensor:
    """Merges the summaries of consecutive vocabulary slices into one per row.

    They come as [R, slices, SUMMARY_WIDTH].
    """
    row = torch.arange(len(slices), device=slices.device)
    with_greedy = slices[row, slices[..., COLUMN.greedy_logit].argmax(1)]
    with_candidate = slices[row, slices[..., COLUMN.candidate_score].argmax(1)]

    # The raw logits' columns come first, and the candidate's follow.
    boundary = COLUMN.biased_log_norm
    merged = torch.cat([with_greedy[:, :boundary], with_candidate[:, boundary:]], dim=1)
    for column in (COLUMN.log_norm, COLUMN.biased_log_norm):
        merged[:, column] = slices[..., column].logsumexp(1)
    return merged


def entropy(logits: Tensor, tempering: Tempering | None) -> Tensor:
    """Each row's logsumexp and the entropy of its softmax, as [R, 2]. Logits must be finite."""
    logits = tempered(logits, tempering)
    log_probabilities = logits.log_softmax(-1)
    entropies = -(log_probabilities.exp() * log_probabilities).sum(-1)
    return torch.stack([logits.logsumexp(-1), entropies], dim=1)


def _without_mask(logits: Tensor, first_id: int, mask_id: int) -> Tensor:
    token_ids = torch.arange(first_id, first_id + logits.shape[1], device=logits.device)
    return logits.masked_fill(token_ids == mask_id, -math.inf)
