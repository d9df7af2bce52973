from demask_common.settings import Settings
from demask_shard.decoding.loops.seeding import SeedingLoop
from demask_shard.decoding.rules import RULES
from demask_shard.decoding.traits import Traits
from demask_shard.step.segments import Segment, Visibility


class Seeded(SeedingLoop):
    """Nemotron's diffusion mode. Finished text is causal, and the open block sees itself whole.

    Blocks follow the prompt, on no grid. The open block's KV lasts for one step.
    """

    reads = ("temperature", "seed", "block_length", "rule", "early_stop")
    rules = tuple(name for name, rule in RULES.items() if not rule.revises)
    own_defaults = (("threshold", Settings.threshold),)
    whole_answer_blocks = True
    fills_holes = False

    def __init__(
        self, prompt: list[int], max_tokens: int, settings: Settings, traits: Traits
    ) -> None:
        super().__init__(prompt, max_tokens, settings, traits)
        self.visibility = Visibility(block_length=1)

    @staticmethod
    def largest_offer(context_length: int, max_block_length: int) -> int:
        return min(context_length, max_block_length)

    @property
    def stops_within_block(self) -> bool:
        return self.may_leave_masks

    def _next_segments(self) -> list[Segment]:
        if self.needs_seed:
            return self._before_block()
        open_block = self._segment(self.block_start, self.block_end)
        open_block.visibility = Visibility(self.settings.block_length, origin=self.block_start)
        return [*self._before_block(), open_block]
