"""The measure by which routers balance shards: an estimate of the positions still to be forwarded.

Routers and shards both use it, so that a router can tell its own share of a shard's load.
"""

from demask.v1 import inference_pb2 as pb
from demask_common.settings import NO_CACHE, Settings

# A usual block of 32 takes 8 steps, so one unit is about one token of a usual answer.
POSITIONS_PER_UNIT = 8
# This is a guess for the rules whose pace depends on the model's confidence.
USUAL_TOKENS_PER_STEP = 4
USUAL_CANVAS_STEPS = 12  # per block, as Google reports for DiffusionGemma

# A router holds a request's settings as a message, and a shard as a dataclass with the same fields.
AnySettings = Settings | pb.Decoding


def outstanding_work(
    loop: str, settings: AnySettings, *, prompt_tokens: int, max_tokens: int, committed: int = 0
) -> int:
    """The units of work left in a request that has committed so many of its `max_tokens`.

    `loop` is the model's default.
    """
    loop = settings.loop or loop
    remaining = max_tokens - committed
    if remaining <= 0:
        return 0
    if loop == "full_attention":
        # The prompt has no prefill of its own here, because it is a part of the canvas.
        positions = _full_attention_positions(
            settings, prompt_tokens + max_tokens, remaining, committed
        )
        return _divide_up(positions, POSITIONS_PER_UNIT)

    if loop == "jacobi":
        # A step forwards a block, and is sure to accept only one token.
        positions = remaining * min(settings.block_length, remaining)
    elif loop == "speculative":
        # A round forwards a block twice, to draft and to verify it.
        positions = 2 * settings.block_length * _divide_up(remaining, USUAL_TOKENS_PER_STEP)
    elif loop == "canvas":
        # Each block is also forwarded once for its final KV.
        forwards = min(settings.max_denoising_steps, USUAL_CANVAS_STEPS) + 1
        positions = _divide_up(remaining, settings.block_length) * forwards * settings.block_length
    elif loop == "seeded":  # Its blocks begin where the prompt ends.
        positions = _block_diffusion_positions(settings, 0, remaining)
    else:
        positions = _block_diffusion_positions(settings, prompt_tokens + committed, remaining)
    prefill = 0 if committed else prefill_work(prompt_tokens)
    return prefill + _divide_up(positions, POSITIONS_PER_UNIT)


def prefill_work(prompt_tokens: int) -> int:
    """The units of work in reading a prompt once: the most that a prefix cache can save."""
    return prompt_tokens // POSITIONS_PER_UNIT


def _block_diffusion_positions(settings: AnySettings, known: int, remaining: int) -> int:
    """Blocks lie on a grid, and each is decoded whole. The first may open with known tokens."""
    block_length = settings.block_length
    known_in_first = known % block_length
    later_blocks = _divide_up(known_in_first + remaining, block_length) - 1
    steps = _steps_to_fill(settings, block_length - known_in_first)
    steps += later_blocks * _steps_to_fill(settings, block_length)
    # The first step of each later block also forwards the block before it, for its final KV.
    return (steps + later_blocks) * block_length


def _full_attention_positions(
    settings: AnySettings, canvas: int, remaining: int, committed: int
) -> int:
    """A step forwards the whole canvas, or with a cache only a window around its block."""
    block_length = settings.block_length
    steps = _steps_for_tokens(settings, remaining)
    if settings.cache in NO_CACHE:
        return steps * canvas

    # The warm-up goes without the cache, and so does the first step of each block.
    warmup_left = max(0, settings.warmup_steps - _steps_for_tokens(settings, committed))
    canvas_steps = min(steps, warmup_left + _divide_up(remaining, block_length))
    window = settings.prefix_look + min(block_length, remaining)
    if settings.cache == "dual":
        window += settings.after_look
    else:
        # The window runs to the canvas's end, so on average it holds half of the later blocks.
        window += max(0, remaining - block_length) // 2
    return canvas_steps * canvas + (steps - canvas_steps) * min(window, canvas)


def _steps_for_tokens(settings: AnySettings, tokens: int) -> int:
    """Under full attention, the last block of an answer may be short."""
    whole_blocks, rest = divmod(tokens, settings.block_length)
    return whole_blocks * _steps_to_fill(settings, settings.block_length) + _steps_to_fill(
        settings, rest
    )


def _steps_to_fill(settings: AnySettings, masks: int) -> int:
    """The steps that one block with so many masks is expected to take."""
    if settings.rule in ("fixed", "scheduled"):
        return min(settings.steps, masks)
    # Hardly any position reaches a threshold of 1, so each step then unmasks only the best.
    tokens_per_step = 1 if settings.threshold >= 1 else USUAL_TOKENS_PER_STEP
    steps = _divide_up(masks, tokens_per_step)
    if settings.rule in ("joint", "indel") and settings.temperature:
        # Sampled tokens may keep changing until the rule's limit ends the block.
        steps += settings.max_post_edit_steps
    return steps


def _divide_up(dividend: int, divisor: int) -> int:
    return (dividend + divisor - 1) // divisor


def kv_use(free_pages: int, total_pages: int) -> float:
    """The share of a shard's KV pages that requests hold."""
    return 1 - free_pages / total_pages if total_pages else 0.0
