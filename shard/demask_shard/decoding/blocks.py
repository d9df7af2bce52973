"""The state of the blocks that are being denoised."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from demask_shard.decoding.predictions import Floats, Ids, Predictions
from demask_shard.step.rows import widen

Mask = NDArray[np.bool_]
Memory = Mapping[str, NDArray[Any]]


class Blocks(NamedTuple):
    """N blocks of length B. A rule never changes it in place: its step returns a new one.

    A token's log-probability and step lie beside it, and the former moves if the token does.
    """

    tokens: Ids  # [N, B]
    writable: Mask  # [N, B] False for the prompt's tail, past the canvas, and once final
    masked: Mask  # [N, B] the writable positions that hold the mask
    logprobs: Floats  # [N, B] of each token, in the step that wrote it
    fixed_at: Ids  # [N, B] that step
    step: Ids  # [N, 1] how many steps the block has taken
    finished: Mask  # [N]
    memory: Memory  # the rule's own arrays, each [N, ...]

    @classmethod
    def opened(cls, tokens: Ids, writable: Mask, memory: Memory) -> "Blocks":
        """Blocks before their first step, with the mask at every writable position."""
        return cls(
            tokens=tokens,
            writable=writable,
            masked=writable,
            logprobs=np.zeros(tokens.shape),
            fixed_at=np.zeros_like(tokens),
            step=np.zeros((len(tokens), 1), np.int32),
            finished=np.zeros(len(tokens), np.bool_),
            memory=memory,
        )

    @property
    def filled(self) -> Mask:
        return self.writable & ~self.masked

    def write(self, selected: Mask, predictions: Predictions) -> "Blocks":
        """Takes a step in which the selected positions get their candidates.

        A block without masks is finished.
        """
        changed = selected & (predictions.candidate != self.tokens)
        masked = self.masked & ~selected
        return Blocks(
            tokens=np.where(changed, predictions.candidate, self.tokens),
            writable=self.writable,
            masked=masked,
            logprobs=np.where(changed, predictions.logprob, self.logprobs),
            fixed_at=np.where(changed, self.step, self.fixed_at),
            step=self.step + 1,
            finished=~np.logical_or.reduce(masked, axis=1),
            memory=self.memory,
        )

    def copy(self) -> "Blocks":
        """Its owner may change a copy in place, apart from the rule's memory."""
        *arrays, memory = self
        return Blocks._make([*(values.copy() for values in arrays), memory])

    def single(self, index: int) -> "Blocks":
        """One of the blocks, as a batch of its own."""
        one = slice(index, index + 1)
        *arrays, _ = self
        memory = {name: values[one] for name, values in self.memory.items()}
        return Blocks._make([*(values[one] for values in arrays), memory])


def join_blocks(batches: Sequence[Blocks]) -> Blocks:
    """Joins batches of one rule and length.

    A memory's last axis may differ, and is padded with zeros.
    """
    if len(batches) == 1:
        return batches[0]
    memory = {}
    for name in batches[0].memory:
        width = max(blocks.memory[name].shape[-1] for blocks in batches)
        memory[name] = np.concatenate([widen(blocks.memory[name], width, 0) for blocks in batches])
    *columns, _ = zip(*batches, strict=True)
    return Blocks._make([*map(np.concatenate, columns), memory])
