"""The masked copies of a text from which a masked model's score of it is made.

A *span* is the part of the continuation that is masked together: all of it under full attention,
and what lies in one block under block diffusion.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Masking(NamedTuple):
    span: range
    masked: NDArray[np.intp]  # positions within the span
    scored: NDArray[np.intp]  # some of those
    weight: float  # of their log-probabilities in the score


def chain(span: range) -> Iterator[Masking]:
    """Reveals the text from left to right. Each token is scored with all later ones masked."""
    for position in span:
        masked = np.arange(position, span.stop)
        yield Masking(span, masked, scored=masked[:1], weight=1.0)


def elbo(span: range, samples: int, seed: int) -> Iterator[Masking]:
    """The lower bound of LLaDA's paper, which masks a uniform count of uniformly chosen tokens.

    The counts are spread evenly from a random offset, which lowers the variance and adds no bias.
    """
    length = len(span)
    if length == 1:
        samples = 1  # All would be the same.
    chance = np.random.default_rng([seed % 2**64, span.start])
    offset = chance.random()
    for sample in range(samples):
        count = 1 + min(int((sample + offset) / samples * length), length - 1)
        masked = span.start + np.sort(chance.choice(length, count, replace=False))
        yield Masking(span, masked, scored=masked, weight=length / count / samples)
