"""Decoding done the slow and obvious way: one request, no cache, and whole rows of logits."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from tests.decoding.plain_rules import PLAIN_RULES, log_softmax
from tests.support.checkpoints import MASK
from tests.support.engines import logits_of


class Written(NamedTuple):
    token_id: int
    own_logprobs: np.ndarray  # of the whole vocabulary, in the step that fixed the token


def decode_plainly(model, canvas, settings, *, whole_blocks, logit_bias=None):
    """Fills the masks of a canvas, and returns what was written by position."""
    length = settings.block_length
    holes = [position for position, token_id in enumerate(canvas) if token_id == MASK]
    canvas = canvas + [MASK] * (-len(canvas) % length if whole_blocks else 0)
    written = {}
    while left := [position for position in holes if position not in written]:
        start = left[0] - left[0] % length if whole_blocks else left[0]
        block = slice(start, start + length)
        seen = set(canvas) - {MASK}
        counts = Counter(each.token_id for each in written.values())
        rule = PLAIN_RULES[settings.rule](canvas[block], start, settings, MASK)
        while not rule.finished:
            visible = canvas[: block.stop] if whole_blocks else canvas
            own = logits_of(model, visible, length if whole_blocks else len(canvas))
            own = own[block].double().numpy()
            logits = _penalised(own, settings, logit_bias or {}, seen, counts)
            rule.apply(logits)
            for column, token_id in enumerate(rule.tokens):
                if token_id != canvas[start + column]:
                    written[start + column] = Written(token_id, log_softmax(own)[column])
            canvas[block] = rule.tokens
    return {position: written[position] for position in holes}


def _penalised(own, settings, logit_bias, seen, counts):
    logits = own.copy()
    for token_id, bias in logit_bias.items():
        logits[:, token_id] += bias
    for token_id in seen:
        column = logits[:, token_id]
        penalty = settings.repetition_penalty
        logits[:, token_id] = np.where(column > 0, column / penalty, column * penalty)
    for token_id, count in counts.items():
        logits[:, token_id] -= settings.presence_penalty + count * settings.frequency_penalty
    return logits
