"""LLaDA2.2's rule, which also deletes and inserts tokens."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from demask_common.settings import Settings
from demask_shard.decoding.blocks import Blocks, Mask, Memory
from demask_shard.decoding.predictions import Floats, Ids, Predictions
from demask_shard.decoding.rules.rule import Rule, SettingColumns, best_masks
from demask_shard.decoding.traits import Traits
from demask_shard.step.controls import RUNNER_UP_IDS, RUNNER_UP_LOGPROBS, Measure
from demask_shard.step.rows import widen

MOST_STEPS = 1000  # per block
ESCAPE_TRIES = 5


class Ranking(NamedTuple):
    """Each position's candidate and its two runners-up. Both arrays are [N, B, 3]."""

    token_ids: Ids
    logprobs: Floats

    @classmethod
    def of(cls, predictions: Predictions) -> "Ranking":
        token_ids = np.dstack([predictions.candidate, predictions.detail(RUNNER_UP_IDS)])
        logprobs = np.dstack([predictions.logprob, predictions.detail(RUNNER_UP_LOGPROBS)])
        return cls(token_ids.astype(np.int32), logprobs)


class Proposal(NamedTuple):
    """The blocks as the model would write them, "delete" and "insert" included. Both are [N, B]."""

    tokens: Ids
    logprobs: Floats


class Indel(Rule):
    """Fills masks and edits tokens, and then carries out what "delete" and "insert" ask for.

    A block keeps its length, so its tokens move and masks return. A position is *original* unless
    an insertion or the padding after a deletion made it. Only original masks follow the schedule;
    the others are due at once. A *final* step fills every mask with text, and ends the block.
    """

    reads = ("threshold", "edit_threshold", "steps", "max_post_edit_steps")
    revises = True
    measures = (Measure.RUNNERS_UP,)

    def __init__(self, mask_id: int = -1, delete_id: int = -1, insert_id: int = -1) -> None:
        """`for_model` supplies the ids."""
        self._mask_id = mask_id
        self._delete_id = delete_id
        self._insert_id = insert_id

    def for_model(self, traits: Traits) -> Rule:
        return Indel(traits.mask_id, *traits.indel_ids)

    def measure(self, settings: Settings) -> Measure:
        return Measure.RUNNERS_UP

    def sampled(self, blocks: Blocks) -> Mask:
        return blocks.masked

    def new_memory(self, block_length: int) -> Memory:
        return {
            "sources": np.zeros((1, block_length), np.int32),
            "original": np.ones((1, block_length), np.bool_),
            "first_masks": np.zeros((1, 1), np.intp),  # how many the block began with
            "post_edit_steps": np.zeros((1, 1), np.intp),  # those without an original mask
            # Each step's proposal, plus 1, so that the zeros of padding equal none.
            "proposals": np.zeros((1, block_length, 0), np.int32),
        }

    def sources(self, blocks: Blocks) -> Ids:
        return blocks.memory["sources"]

    def step(self, blocks: Blocks, predictions: Predictions, settings: SettingColumns) -> Blocks:
        memory = blocks.memory
        original_masks = blocks.masked & memory["original"]
        first_masks = np.where(blocks.step == 0, _count(blocks.masked), memory["first_masks"])
        post_edit_steps = memory["post_edit_steps"] + (_count(original_masks) == 0)

        filled = _masks_to_fill(blocks, predictions, settings, first_masks)
        most_post_steps = settings["max_post_edit_steps"]
        leaves_original = _count(original_masks & ~filled) > 0
        final = np.where(most_post_steps > 0, post_edit_steps >= most_post_steps, ~leaves_original)
        final |= blocks.step + 1 >= MOST_STEPS

        is_confident = predictions.confidence > settings["edit_threshold"]
        edited = blocks.filled & is_confident & (predictions.candidate != blocks.tokens)
        selected = filled | edited | (blocks.masked & final)
        ranking = Ranking.of(predictions)
        proposal = self._propose(blocks, selected, final, ranking)

        may_escape = selected.any(axis=1) & ~final[:, 0]
        for index in np.flatnonzero(may_escape & _is_repeat(proposal.tokens, memory["proposals"])):
            _escape(int(index), proposal, blocks, ranking)

        after, moved = self._rebuild(blocks, proposal)
        is_settled = ~after.masked.any(axis=1) & (after.tokens == blocks.tokens).all(axis=1)
        return after._replace(
            finished=final[:, 0] | is_settled,
            memory={
                **moved,
                "first_masks": first_masks,
                "post_edit_steps": post_edit_steps,
                "proposals": _with_proposal(blocks, proposal),
            },
        )

    def _propose(self, blocks: Blocks, selected: Mask, final: Mask, ranking: Ranking) -> Proposal:
        is_text = (ranking.token_ids != self._delete_id) & (ranking.token_ids != self._insert_id)
        rank = np.where(final, is_text.argmax(axis=2), 0)[..., None]
        tokens = np.take_along_axis(ranking.token_ids, rank, axis=2)[..., 0]
        logprobs = np.take_along_axis(ranking.logprobs, rank, axis=2)[..., 0]
        changed = selected & (tokens != blocks.tokens)
        return Proposal(
            np.where(changed, tokens, blocks.tokens), np.where(changed, logprobs, blocks.logprobs)
        )

    def _rebuild(self, blocks: Blocks, proposal: Proposal) -> tuple[Blocks, Memory]:
        """Returns the blocks after the proposal's deletions and insertions, and what moves too.

        An insertion puts a mask before what its position held. What passes the end is lost.
        """
        deletes = blocks.writable & (proposal.tokens == self._delete_id)
        inserts = blocks.writable & (proposal.tokens == self._insert_id)
        new_columns = np.cumsum(1 + inserts.astype(np.intp) - deletes, axis=1) - 1
        stays = ~deletes & (new_columns < blocks.tokens.shape[1])
        new_places = (stays.nonzero()[0], new_columns[stays])

        def moved(values: NDArray[Any], filler: float) -> NDArray[Any]:
            result = np.full_like(values, filler)
            result[new_places] = values[stays]
            return result

        tokens = moved(np.where(inserts, blocks.tokens, proposal.tokens), self._mask_id)
        after = blocks._replace(
            tokens=tokens,
            masked=blocks.writable & (tokens == self._mask_id),
            logprobs=moved(np.where(inserts, blocks.logprobs, proposal.logprobs), 0),
            fixed_at=np.where(tokens != blocks.tokens, blocks.step, blocks.fixed_at),
            step=blocks.step + 1,
        )
        columns = np.indices(tokens.shape, np.int32)[1]
        original = moved(blocks.memory["original"], False)
        return after, {"original": original, "sources": moved(columns, 0)}


def _masks_to_fill(
    blocks: Blocks, predictions: Predictions, settings: SettingColumns, first_masks: NDArray[Any]
) -> Mask:
    """The confident masks, or the most confident if that is fewer than the schedule asks for."""
    share, remainder = np.divmod(first_masks, settings["steps"])
    quota = _count(blocks.masked & ~blocks.memory["original"]) + share + (blocks.step < remainder)
    confident = blocks.masked & (predictions.confidence > settings["threshold"])
    overdue = blocks.masked & (blocks.step >= settings["steps"])
    filled: Mask = confident | overdue | best_masks(blocks, predictions.confidence, quota)
    return filled


def _escape(index: int, proposal: Proposal, blocks: Blocks, ranking: Ranking) -> None:
    """Changes one block's proposal in place until it is new, so that the block cannot cycle."""
    tokens = proposal.tokens[index]
    earlier = blocks.memory["proposals"][index]
    for attempt in range(ESCAPE_TRIES):
        changes = np.flatnonzero(tokens != blocks.tokens[index])
        if not (len(changes) and _is_repeat(tokens, earlier)):
            return
        column = changes[attempt % len(changes)]
        rank = int(ranking.token_ids[index, column, 0] == tokens[column])
        tokens[column] = ranking.token_ids[index, column, rank]
        is_as_before = tokens[column] == blocks.tokens[index, column]
        logprobs = blocks.logprobs[index] if is_as_before else ranking.logprobs[index, :, rank]
        proposal.logprobs[index, column] = logprobs[column]


def _is_repeat(tokens: Ids, earlier: Ids) -> Mask:
    """Whether [..., B] tokens are among the [..., B, steps] remembered proposals."""
    is_repeat: Mask = (earlier == tokens[..., None] + 1).all(axis=-2).any(axis=-1)
    return is_repeat


def _with_proposal(blocks: Blocks, proposal: Proposal) -> Ids:
    most_steps = int(blocks.step.max())
    proposals = widen(blocks.memory["proposals"][..., :most_steps], most_steps + 1, 0)
    proposals[np.arange(len(proposals)), :, blocks.step[:, 0]] = proposal.tokens + 1
    return proposals


def _count(marks: Mask) -> NDArray[Any]:
    counts: NDArray[Any] = marks.sum(axis=1, keepdims=True)
    return counts
