"""What the fault runs share: ways to strike a shard, and the check of an answer."""

import signal

import numpy as np
import torch

from demask_shard.step.noise import gumbel, noise_keys
from tests.support.checkpoints import MASK
from tests.support.engines import logits_of

BLOCK, THRESHOLD = 8, 0.9
NEAR_TIE = 2e-4  # how far float32 rounding can move this checkpoint's logits
FAULTS = {
    "kill": lambda shard: shard.process.kill(),
    "kill its rank": lambda shard: shard.descendants()[0].kill(),
    "freeze": lambda shard: shard.process.send_signal(signal.SIGSTOP),
    "freeze its rank": lambda shard: shard.descendants()[0].suspend(),
    "drain": lambda shard: shard.process.terminate(),
}


def closest_call(model, prompt, tokens, index, temperature, seed):
    """The smallest margin of any decision in the block of `tokens[index]`.

    The block is decoded again without cache or batch.
    """
    start = (len(prompt) + index) // BLOCK * BLOCK
    canvas = (prompt + tokens)[: max(start, len(prompt))]
    canvas += [MASK] * (start + BLOCK - len(canvas))
    margins, step = [], 0
    while masked := [
        position for position in range(start, start + BLOCK) if canvas[position] == MASK
    ]:
        logits = logits_of(model, canvas, BLOCK)[masked]
        scores = logits + temperature * torch.from_numpy(
            gumbel(noise_keys(seed, masked, step), np.arange(512))
        )
        best, candidates = scores[:, :MASK].topk(2)
        confidences = logits.softmax(1)[range(len(masked)), candidates[:, 0]]
        bar = min(THRESHOLD, confidences.max() - 1e-5)
        rivals = confidences if bar == THRESHOLD else confidences.sort().values[:-1]
        margins += (best[:, 0] - best[:, 1]).tolist() + (rivals / bar).log().abs().tolist()
        for position, token, confidence in zip(
            masked, candidates[:, 0].tolist(), confidences, strict=True
        ):
            canvas[position] = token if confidence >= bar else MASK
        step += 1
    return min(margins)


def is_near_tie(model, prompt, tokens, index, settings):
    """On a CPU, a step's company changes the rounding, which can turn such a decision."""
    margin = closest_call(model, prompt, tokens, index, settings["temperature"], settings["seed"])
    return margin < NEAR_TIE


def first_difference(actual, expected):
    return next(
        n for n, pair in enumerate(zip(actual, expected, strict=True)) if pair[0] != pair[1]
    )
