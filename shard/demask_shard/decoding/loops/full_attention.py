from collections.abc import Hashable, Sequence
from typing import Self

from demask_common.settings import CACHE_SETTINGS, NO_CACHE, Settings
from demask_shard.decoding.cohort import Cohort
from demask_shard.decoding.loops.masked import DenoisingCohort, MaskedLoop
from demask_shard.decoding.loops.smoothing import Smoothing, SmoothingCohort
from demask_shard.decoding.rules import RULES
from demask_shard.decoding.traits import Traits
from demask_shard.step.segments import Segment, Visibility


class FullAttention(MaskedLoop):
    """For models in which every position sees the whole canvas, so any cache is approximate.

    With a cache, a block's first step after the warm-up *refreshes* the KV of the whole canvas. Its
    other steps forward only a window around the block, against that KV.
    """

    reads = (
        "temperature",
        "seed",
        "block_length",
        "rule",
        "early_stop",
        "cache",
        "cont_weight",
        *CACHE_SETTINGS,
    )
    rules = tuple(name for name, rule in RULES.items() if not rule.revises)
    # Every step pays for the whole canvas, and its length affects the answer.
    default_max_tokens = 256
    keeps_embeddings = True

    def __init__(
        self, prompt: list[int], max_tokens: int, settings: Settings, traits: Traits
    ) -> None:
        super().__init__(prompt, max_tokens, settings, traits)
        self.visibility = Visibility(self.length)
        # The pages hold the refresh of the block that starts here.
        self._refreshed_for: int | None = None
        self._smoothing = (
            Smoothing(settings, self.length, self.mask_id) if settings.cont_weight else None
        )

    @staticmethod
    def largest_offer(context_length: int, max_block_length: int) -> int:
        return context_length

    @property
    def cohort_key(self) -> Hashable:
        return super().cohort_key, self._smoothing is None

    @classmethod
    def form_cohort(cls, loops: Sequence[Self], first_tokens: Sequence[int]) -> Cohort:
        kind = SmoothingCohort if loops[0]._smoothing else DenoisingCohort
        return kind(loops, first_tokens)

    def rule_settings(self) -> Settings:
        return self._smoothing.rule_settings(self.steps) if self._smoothing else self.settings

    def on_launch(self) -> None:
        if self._smoothing:
            self._smoothing.record(self.offer.segments[0], self.steps)
        if self.settings.cache not in NO_CACHE and self.steps >= self.settings.warmup_steps:
            self._refreshed_for = self.block_start
        self._drop_offer()

    def _next_segments(self) -> list[Segment]:
        segment = self._segment(*self._window())
        if self._smoothing:
            self._smoothing.apply(segment)
        return [segment]

    def _final_length(self) -> int:
        return 0

    def _window(self) -> tuple[int, int]:
        settings = self.settings
        if self._refreshed_for != self.block_start:
            return 0, self.length
        # The window must hold the row that scores the block's first position.
        start = max(0, self.block_start - max(settings.prefix_look, self.traits.shift))
        if settings.cache == "dual":
            return start, min(self.length, self.block_end + settings.after_look)
        return start, self.length
