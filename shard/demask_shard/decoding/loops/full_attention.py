from demask_common.settings import CACHE_SETTINGS, NO_CACHE, Settings
from demask_shard.decoding.loops.masked import MaskedLoop
from demask_shard.decoding.predictions import Predictions
from demask_shard.decoding.rules import RULES
from demask_shard.decoding.segment import Segment

# Under smoothing, each step lowers the threshold from 1 and raises the weight from FIRST_WEIGHT by RAMP.
FIRST_WEIGHT = 0.15
RAMP = 0.02


class FullAttention(MaskedLoop):
    """For models in which every position sees the whole canvas, so that any cache is an approximation.

    With a cache, a block's first step after the warm-up forwards everything, and the others only a window around the
    block, against that step's KV. With smoothing, a mask's input also holds what the last step expected there.
    """

    reads = ("temperature", "seed", "block_length", "rule", "early_stop", "cache", "cont_weight", *CACHE_SETTINGS)
    rules = tuple(name for name, rule in RULES.items() if not rule.revises)
    default_max_tokens = 256  # every step pays for the whole canvas, and its length affects the answer
    smooths = True

    def __init__(self, prompt: list[int], max_tokens: int, settings: Settings, mask_id: int) -> None:
        super().__init__(prompt, max_tokens, settings, mask_id)
        self._refreshed_for: int | None = None  # the start of the block whose cache the pages hold
        self._smoothing: dict[int, float] = {}  # by masked position, the weight of its kept vector

    @staticmethod
    def longest_segment(context_length: int, max_block_length: int) -> int:
        return context_length

    @property
    def attention_block(self) -> int:
        return self.length

    @property
    def prefilling(self) -> bool:
        return False

    @property
    def smallest_segment(self) -> int:
        return len(self._window())

    def next_segment(self, budget: int) -> Segment:
        window = self._window()
        segment = self._denoising_segment(window.start, window.stop)
        if self.settings.cont_weight:
            segment.rows = [*segment.rows, *range(self._end, window.stop)]  # every mask that it forwards
            segment.smoothing = {p: self._smoothing[p] for p in segment.rows if p in self._smoothing}
            segment.keeps = True
        return segment

    def advance(self, segment: Segment, predictions: Predictions) -> list[int]:
        settings, threshold = self.settings, self.settings.threshold
        if settings.cache not in NO_CACHE and self.steps >= settings.warmup_steps:
            self._refreshed_for = self._start
        if settings.cont_weight:
            threshold = max(threshold, 1 - RAMP * self.steps)
            self._smoothing |= dict.fromkeys(segment.rows, min(settings.cont_weight, FIRST_WEIGHT + RAMP * self.steps))
        return self._apply_rule(predictions, threshold)

    def _window(self) -> range:
        settings = self.settings
        if self._refreshed_for != self._start:
            return range(self.length)
        end = min(self.length, self._end + settings.after_look) if settings.cache == "dual" else self.length
        return range(max(0, self._start - settings.prefix_look), end)
