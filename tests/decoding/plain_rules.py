"""The rules for one block at a time, in plain Python on whole rows of logits.

They are the batched rules' oracles.
"""

from itertools import groupby, takewhile

import numpy as np

from demask_shard.step.noise import gumbel, noise_keys


class PlainRule:
    """Denoises one block.

    `tokens` may open with prompt tokens, and `start` is the block's first position.
    """

    def __init__(self, tokens, start, settings, mask_id):
        self.tokens, self.start, self.settings, self.mask_id = (
            list(tokens),
            start,
            settings,
            mask_id,
        )
        self.writable = [column for column, token in enumerate(tokens) if token == mask_id]
        self.written = {}  # by column, its token's log-probability and step
        self.step = 0
        self.finished = False

    @property
    def masked(self):
        return [column for column in self.writable if self.tokens[column] == self.mask_id]

    @property
    def filled(self):
        return [column for column in self.writable if self.tokens[column] != self.mask_id]

    def inputs(self):
        """What the model sees.

        That is each position's token id, and its share in a blend with the mask or None.
        """
        return [(token, None) for token in self.tokens]

    def apply(self, logits):
        """Takes one step on [block, vocabulary] logits. Returns the columns that changed."""
        candidates, confidences = self.draw(self.biased(logits), self.settings.temperature)
        changes = [
            column
            for column in self.select(confidences)
            if candidates[column] != self.tokens[column]
        ]
        for column in changes:
            self.tokens[column] = candidates[column]
            self.written[column] = (log_softmax(logits)[column, candidates[column]], self.step)
        self.step += 1
        self.finished = not self.masked
        return changes

    def biased(self, logits):
        return logits

    def draw(self, logits, temperature):
        """Each position's candidate and its confidence."""
        columns = np.arange(len(logits))
        keys = noise_keys(self.settings.seed, self.start + columns, self.step)
        scores = logits + temperature * gumbel(keys, np.arange(logits.shape[1]))
        scores[:, self.mask_id] = -np.inf
        candidates = scores.argmax(1)
        return candidates.tolist(), np.exp(log_softmax(logits)[columns, candidates]).tolist()


def log_softmax(logits):
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


class Threshold(PlainRule):
    def select(self, confidences):
        bar = min(
            self.settings.threshold, max(confidences[column] for column in self.masked) - 1e-5
        )
        return [column for column in self.masked if confidences[column] >= bar]


class Credit(Threshold):
    table = 0.0  # dense: [block, vocabulary]

    def biased(self, logits):
        favourites, probabilities = self.draw(logits, temperature=0)
        self.table = 0.8 * self.table + np.zeros_like(logits)
        for column in self.masked:
            self.table[column, favourites[column]] += probabilities[column] ** 0.2
        return logits + 0.7 * np.log1p(self.table)


class Hierarchy(PlainRule):
    def select(self, confidences):
        selected = {
            column for column in self.masked if confidences[column] > self.settings.threshold
        }
        for _, run in groupby(enumerate(self.masked), key=lambda pair: pair[1] - pair[0]):
            best = max((column for _, column in run), key=confidences.__getitem__)
            if confidences[best] > self.settings.low_threshold:
                selected.add(best)
        return selected | {max(self.masked, key=confidences.__getitem__)}


class Fixed(PlainRule):
    def select(self, confidences):
        share, extra = divmod(len(self.writable), self.settings.steps)
        return sorted(self.masked, key=confidences.__getitem__, reverse=True)[
            : share + (self.step < extra)
        ]


class Soft(PlainRule):
    def inputs(self):
        inputs = super().inputs()
        for column in self.filled:
            inputs[column] = (self.favourites[column], self.probabilities[column])
        return inputs

    def select(self, confidences):
        confident = list(
            takewhile(lambda column: confidences[column] >= self.settings.threshold, self.masked)
        )
        return self.filled + (confident or self.masked[:1])

    def apply(self, logits):
        self.favourites, self.probabilities = self.draw(logits, temperature=0)
        changes = super().apply(logits)
        settled = not changes or all(self.probabilities[column] >= 0.9 for column in self.writable)
        self.finished = not self.masked and (settled or self.step >= len(self.tokens))


class Joint(PlainRule):
    post_edit_steps = 0

    def biased(self, logits):
        biased = logits.copy()
        biased[range(1, len(logits)), self.tokens[:-1]] -= self.settings.penalty_lambda
        return biased

    def select(self, confidences):
        unmasked = [
            column for column in self.masked if confidences[column] > self.settings.threshold
        ]
        if self.masked and not unmasked:
            unmasked = [max(self.masked, key=confidences.__getitem__)]
        return unmasked + [
            column for column in self.filled if confidences[column] > self.settings.edit_threshold
        ]

    def apply(self, logits):
        self.post_edit_steps += not self.masked
        changes = super().apply(logits)
        self.finished = not self.masked and (
            not changes or self.post_edit_steps >= self.settings.max_post_edit_steps
        )


PLAIN_RULES = {
    rule.__name__.lower(): rule for rule in (Threshold, Credit, Hierarchy, Fixed, Soft, Joint)
}
