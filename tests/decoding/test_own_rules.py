"""The rules that single families bring, against plain twins that see whole rows of logits."""

import math

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from demask_common.settings import Settings
from demask_shard.decoding.loops.block_diffusion import BlockDiffusion
from demask_shard.decoding.traits import Traits
from demask_shard.step.noise import gumbel, noise_keys
from demask_shard.step.rows import HeadInputs
from tests.decoding.plain_rules import log_softmax
from tests.support.sampling import summaries_of

VOCABULARY, MASK, DELETE, INSERT = 24, 0, 1, 2
TRAITS = Traits(mask_id=MASK, vocab_size=VOCABULARY, indel_ids=(DELETE, INSERT))
LENGTH = 8


def logits_at(seed, step):
    """A few favourites, edits among them, return every other step, so that blocks try to cycle."""
    logits = np.random.default_rng([seed, step % 2 if seed % 2 else step]).normal(
        size=(LENGTH, VOCABULARY)
    )
    logits[:, :6] = 3 * logits[:, :6] + 2
    return logits.astype(np.float32).astype(np.float64)


def ranked_ids(logits, settings, column, step, sampled):
    scores = logits[column].copy()
    if sampled:
        noise = gumbel(noise_keys(settings.seed, [column], step), np.arange(VOCABULARY))[0]
        scores += settings.temperature * noise
    return [token for token in np.argsort(-scores).tolist() if token != MASK]


def plain_indel(prompt, settings):
    """Yields the block after each step."""
    slots = [(token, True) for token in prompt + [MASK] * (LENGTH - len(prompt))]
    columns = range(len(prompt), LENGTH)
    post, seen = 0, []
    for step in range(1000):
        logits = logits_at(settings.seed, step)
        block = [token for token, _ in slots]
        masks = [column for column in columns if block[column] == MASK]
        flagged = [column for column in masks if slots[column][1]]
        ranked = {each: ranked_ids(logits, settings, each, step, each in masks) for each in columns}
        confidence = {each: np.exp(log_softmax(logits)[each, ranked[each][0]]) for each in columns}

        post += not flagged
        share, rest = divmod(len(columns), settings.steps)
        quota = len(masks) - len(flagged) + share + (step < rest)
        fills = [column for column in masks if confidence[column] > settings.threshold]
        if step >= settings.steps:
            fills = masks
        elif len(fills) < quota:
            fills = sorted(masks, key=lambda column: -confidence[column])[:quota]
        edits = [
            column
            for column in columns
            if block[column] not in (MASK, ranked[column][0])
            and confidence[column] > settings.edit_threshold
        ]
        most = settings.max_post_edit_steps
        final = step == 999 or (post >= most if most else set(flagged) <= set(fills))

        selected = (masks if final else fills) + edits
        written = list(block)
        for column in selected:
            barred = (DELETE, INSERT) if final else ()
            written[column] = next(token for token in ranked[column] if token not in barred)
        for attempt in range(5 if selected and not final else 0):
            changes = [column for column in columns if written[column] != block[column]]
            if written not in seen or not changes:
                break
            column = changes[attempt % len(changes)]
            written[column] = next(token for token in ranked[column] if token != written[column])
        seen.append(written)

        rebuilt = []
        for token, slot in zip(written, slots, strict=True):
            if token == INSERT:
                rebuilt += [(MASK, False), slot]
            elif token != DELETE:
                rebuilt.append((token, slot[1]))
        slots = (rebuilt + [(MASK, False)] * LENGTH)[:LENGTH]
        after = [token for token, _ in slots]
        yield after
        if final or (MASK not in after and after == block):
            return


def plain_scheduled(prompt, settings):
    """Yields the block after each step."""
    block = prompt + [MASK] * (LENGTH - len(prompt))
    pace, step = 1 - settings.schedule_eps, 0
    for tick in range(settings.steps):
        masks = [column for column, token in enumerate(block) if token == MASK]
        quota = math.floor(len(masks) * pace / (settings.steps - tick * pace))
        quota = len(masks) if tick == settings.steps - 1 else quota
        if not quota:
            continue
        logits = logits_at(settings.seed, step)
        candidates, scores = {}, {}
        for column in masks:
            probabilities = np.exp(log_softmax(logits)[column])
            candidates[column] = ranked_ids(logits, settings, column, step, sampled=True)[0]
            first, second = np.sort(np.delete(probabilities, MASK))[:-3:-1]
            scores[column] = {
                "confidence": probabilities[candidates[column]],
                "margin": first - second,
                "entropy": probabilities @ np.log(probabilities),
            }[settings.rank_by]
        for column in sorted(masks, key=scores.get, reverse=True)[:quota]:
            block[column] = candidates[column]
        step += 1
        yield list(block)


def decode_together(rule, requests):
    """Returns each request's settings and prompt, and its block after each step."""
    first_steps, cases = {}, {}
    for request in map(dict, requests):
        prompt, first_step = [3] * request.pop("prompt_length"), request.pop("first_step")
        settings = Settings(rule=rule, block_length=LENGTH, **request)
        loop = BlockDiffusion(prompt, LENGTH - len(prompt), settings, TRAITS)
        first_steps[loop], cases[loop] = first_step, (settings, prompt, [])
    step = 0
    while not all(loop.finished for loop in cases):
        loops = [loop for loop in cases if first_steps[loop] <= step and not loop.finished]
        step += 1
        if not loops:
            continue
        logits = np.concatenate([logits_at(loop.settings.seed, loop.steps) for loop in loops])
        cohort = BlockDiffusion.form_cohort(loops, range(0, len(logits), LENGTH))
        cohort.rehearse()
        inputs = HeadInputs(cohort.rows, {}, cohort.controls)
        cohort.advance(summaries_of(torch.from_numpy(logits).float(), inputs, MASK))
        cohort.settle()
        for loop in loops:
            cases[loop][2].append(loop.canvas[:LENGTH].tolist())
    return cases.values()


REQUESTS = st.fixed_dictionaries(
    {
        "prompt_length": st.integers(1, LENGTH - 1),
        "first_step": st.integers(0, 5),
        "seed": st.integers(0, 10_000),
        "temperature": st.sampled_from([0.0, 0.5, 2.0]),
        "threshold": st.sampled_from([0.0, 0.5, 0.95]),
        "edit_threshold": st.sampled_from([0.0, 0.6]),
        "max_post_edit_steps": st.sampled_from([0, 1, 12]),
        "steps": st.integers(1, 20),
        "rank_by": st.sampled_from(["entropy", "margin", "confidence"]),
        "schedule_eps": st.sampled_from([0.0, 0.001, 0.3, 1.0]),
    }
)


@given(requests=st.lists(REQUESTS, min_size=1, max_size=4))
def test_indel_equals_its_plain_twin_and_ends_with_text_alone(requests):
    for settings, prompt, blocks in decode_together("indel", requests):
        assert blocks == list(plain_indel(prompt, settings))
        assert not {MASK, DELETE, INSERT} & set(blocks[-1])


@given(requests=st.lists(REQUESTS, min_size=1, max_size=4))
def test_scheduled_equals_its_plain_twin(requests):
    for settings, prompt, blocks in decode_together("scheduled", requests):
        assert blocks == list(plain_scheduled(prompt, settings))
