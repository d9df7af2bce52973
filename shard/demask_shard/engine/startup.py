"""From options to a warm engine."""

import logging

from demask_common.errors import StartupError
from demask_common.grammar.tokenizer import GrammarTokenizer
from demask_common.settings import MAX_BLOCK_LENGTH
from demask_shard.decoding.loops import LOOPS
from demask_shard.decoding.loops.loop import Loop
from demask_shard.decoding.rules import OWN_RULES
from demask_shard.decoding.rules.rule import Rule
from demask_shard.decoding.traits import Traits
from demask_shard.engine.engine import Engine
from demask_shard.engine.model_setup import explaining_out_of_memory
from demask_shard.engine.options import EngineOptions
from demask_shard.models.loading.checkpoint import Checkpoint
from demask_shard.models.model import Model
from demask_shard.running.graphs import GraphRunner
from demask_shard.running.memory import spare_bytes
from demask_shard.running.runner import CudaRunner, Runner
from demask_shard.running.warm_up import warm_up
from demask_shard.scheduling.limits import Limits
from demask_shard.scheduling.window import window_pages_per_request
from demask_shard.step.controls import Measure
from demask_shard.step.pages import PAGE_SIZE, pages_for

log = logging.getLogger(__name__)

DEFAULT_TOKEN_BUDGETS = {"cuda": 8192, "cpu": 1024}
# Graphs have room for this many, on average. A step with more runs without a graph.
SEGMENTS_PER_REQUEST = 2
WINDOW_SHARE = 0.5  # of the cache's memory. Sliding layers get more only if one request needs it.


def build_engine(
    checkpoint: Checkpoint,
    model: Model,
    options: EngineOptions,
    tokenizer: GrammarTokenizer | None = None,
) -> Engine:
    """All ranks of a shard must call this together. Only grammars need the tokenizer."""
    loop = LOOPS[checkpoint.family.loop]
    with explaining_out_of_memory(checkpoint):
        limits = _fit_limits(checkpoint, model, loop, options)
        runner = make_runner(model, loop, limits, options)
        for tokens in _warm_up_sizes(model, loop, limits, options):
            warm_up(runner, tokens, _measures_of(checkpoint))
    traits = Traits(
        mask_id=model.tables.mask_id,
        vocab_size=model.config.vocab_size,
        context_length=limits.context_length,
        shift=int(checkpoint.family.shifted),
        indel_ids=model.config.indel_ids or (),
    )
    return Engine(
        runner,
        loop,
        traits=traits,
        limits=limits,
        prefix_cache=options.prefix_cache,
        tokenizer=tokenizer,
    )


def make_runner(model: Model, loop: type[Loop], limits: Limits, options: EngineOptions) -> Runner:
    cache = model.new_cache(
        limits.total_pages * PAGE_SIZE, loop.keeps_embeddings, limits.window_pages * PAGE_SIZE
    )
    if model.backend.device.type != "cuda":
        return Runner(model, cache)
    if not options.cuda_graphs:
        return CudaRunner(model, cache)
    log.info("compiling kernels and capturing CUDA graphs")
    return GraphRunner(
        model,
        cache,
        lane_tokens=limits.token_budget,
        most_segments=SEGMENTS_PER_REQUEST * limits.max_running * limits.groups,
        context=limits.context_length,
    )


def _warm_up_sizes(
    model: Model, loop: type[Loop], limits: Limits, options: EngineOptions
) -> list[int]:
    # A CPU has nothing to compile, and would take long over more.
    if model.backend.device.type != "cuda":
        return [PAGE_SIZE]
    # The largest step proves that everything fits.
    # The others compile the tiles that no graph has needed.
    largest = _largest_step(loop, limits.context_length, limits.token_budget)
    captured = limits.token_budget if options.cuda_graphs else 0
    powers_of_two = [1 << bits for bits in range(largest.bit_length())]
    uncaptured = [size for size in powers_of_two if captured < size < largest]
    # The head runs outside the graphs, and cuBLAS loads other kernels for other numbers of rows.
    head_sizes = [size for size in (1, 32, 64, 128, 192, 256, 320) if size < largest]
    return [largest, *uncaptured, *head_sizes]


def _measures_of(checkpoint: Checkpoint) -> list[Measure]:
    """What the family's loop and rules can ask of the sampler besides summaries."""
    family = checkpoint.family
    askers: list[type[Loop] | Rule] = [LOOPS[family.loop]]
    askers += [OWN_RULES[name] for name in family.own_rules]
    return [measure for asker in askers for measure in asker.measures]


def _largest_step(loop: type[Loop], context_length: int, token_budget: int) -> int:
    return max(token_budget, loop.largest_offer(context_length, MAX_BLOCK_LENGTH))


def _fit_limits(
    checkpoint: Checkpoint, model: Model, loop: type[Loop], options: EngineOptions
) -> Limits:
    context_length = options.context_length or model.config.max_positions
    groups = options.dp_attention
    step_tokens = options.step_tokens or DEFAULT_TOKEN_BUDGETS[model.backend.device.type]
    budget = _share_of_group(step_tokens, groups, "--step-tokens")
    max_running = _share_of_group(options.max_running, groups, "--max-running")
    largest_step = _largest_step(loop, context_length, budget)
    page_bytes = model.cache_bytes_per_slot(loop.keeps_embeddings) * PAGE_SIZE
    spare = spare_bytes(
        model,
        largest_step,
        loop.keeps_embeddings,
        _measures_of(checkpoint),
        options.gpu_memory_fraction,
    )
    window, window_pages = 0, 0
    if model.config.gemma:
        window = model.config.gemma.window
        block_length = checkpoint.block_length or MAX_BLOCK_LENGTH
        per_request = window_pages_per_request(min(window, context_length), block_length)
        max_running, window_pages = _fit_window_pool(
            model, per_request, pages_for(largest_step), spare, max_running
        )
        spare -= window_pages * PAGE_SIZE * model.window_bytes_per_slot()
    affordable = max(0, spare // page_bytes)

    if options.kv_tokens:
        pages = pages_for(options.kv_tokens)
    else:
        pages = min(affordable, max_running * pages_for(context_length))
    if not 0 < pages <= affordable:
        raise StartupError(
            f"free memory holds a KV cache of {affordable * PAGE_SIZE} positions, "
            "which is too few: lower --kv-tokens or --step-tokens, "
            "or on a GPU raise --gpu-memory-fraction"
        )

    positions = pages * PAGE_SIZE
    if positions < context_length:
        if options.context_length:
            raise StartupError(
                f"--context-length {context_length} exceeds the KV cache's {positions} positions"
            )
        log.warning(
            "the KV cache limits requests to %d of the model's %d positions",
            positions,
            context_length,
        )
    log.info("KV cache: %d positions in %.2f GiB", positions, pages * page_bytes / 2**30)
    if groups > 1:
        log.info("each of the %d attention groups has such a cache", groups)
    return Limits(
        context_length=min(context_length, positions),
        max_running=max_running,
        max_waiting=options.max_waiting,
        token_budget=budget,
        total_pages=pages,
        window=window,
        window_pages=window_pages,
        groups=groups,
        pull_seconds=options.pull_timeout,
    )


def _share_of_group(total: int, groups: int, flag: str) -> int:
    if total < groups:
        raise StartupError(f"{flag} {total} must be at least --dp-attention {groups}", flags=[flag])
    return total // groups


def _fit_window_pool(
    model: Model, pages_per_request: int, pages_per_step: int, spare: int, wanted: int
) -> tuple[int, int]:
    """How many requests can run at once, and the pages that their sliding layers then need."""
    page_bytes = model.window_bytes_per_slot() * PAGE_SIZE
    max_running = wanted
    if page_bytes:
        affordable = int(spare * WINDOW_SHARE) // page_bytes - pages_per_step
        max_running = max(1, min(max_running, affordable // pages_per_request))
    if max_running < wanted:
        log.warning("free memory holds the sliding windows of %d requests at once", max_running)
    pages = max_running * pages_per_request + pages_per_step
    log.info("sliding windows: %.2f GiB", pages * page_bytes / 2**30)
    return max_running, pages
