"""From options to a warm engine."""

import logging

import torch

from demask_common.errors import StartupError
from demask_common.settings import MAX_BLOCK_LENGTH
from demask_shard.decoding.loops import LOOPS
from demask_shard.decoding.loops.loop import Loop
from demask_shard.engine.engine import Engine
from demask_shard.engine.graphs import GraphRunner
from demask_shard.engine.limits import Limits
from demask_shard.engine.memory import spare_bytes, warm_up
from demask_shard.engine.options import EngineOptions
from demask_shard.engine.pages import pages_for
from demask_shard.engine.runner import CudaRunner, Runner
from demask_shard.kernels import kernels_for
from demask_shard.kernels.batch import PAGE_SIZE
from demask_shard.models.checkpoint import Checkpoint
from demask_shard.models.parallel import Split
from demask_shard.models.sources import RandomSource, SafetensorsSource
from demask_shard.models.transformer import Transformer
from demask_shard.models.weights import WeightLoader

log = logging.getLogger(__name__)


def build_engine(
    checkpoint: Checkpoint, mask_id: int | None, options: EngineOptions, rank: int = 0, rendezvous: str = ""
) -> Engine:
    """All ranks of a shard must call this together."""
    if (options.context_length or 0) > checkpoint.config.max_positions:
        raise StartupError(
            f"--context-length {options.context_length} exceeds the model's {checkpoint.config.max_positions} positions"
        )
    loop = LOOPS[checkpoint.family.loop]
    try:
        model = load_model(checkpoint, mask_id, options, rank, rendezvous)
        limits = _fit_limits(model, loop, options)
        cache = model.new_cache(limits.total_pages * PAGE_SIZE, loop.smooths)
        if model.device.type == "cuda" and options.cuda_graphs:
            log.info("compiling kernels and capturing CUDA graphs")
            runner: Runner = GraphRunner(model, cache, limits)
        else:
            runner = (CudaRunner if model.device.type == "cuda" else Runner)(model, cache)
        warm_up(runner, 1)
        if cache.kv.is_cuda:  # a CPU would take long over these, and has nothing to compile
            largest = _largest_step(loop, limits.context_length, limits.token_budget)
            # The largest proves that everything fits. The others compile the tiles that no graph has needed.
            uncaptured = range(limits.token_budget + 1 if options.cuda_graphs else 1, largest)
            for tokens in [largest, *(1 << bits for bits in range(largest.bit_length()) if 1 << bits in uncaptured)]:
                warm_up(runner, tokens)
    except torch.OutOfMemoryError:
        raise StartupError(
            f"{checkpoint.name} does not fit in the GPU's free memory: free some, raise --tp, "
            "or lower --step-tokens, --kv-tokens or --gpu-memory-fraction"
        ) from None
    return Engine(runner, loop, mask_id, limits, options.prefix_cache)


def load_model(
    checkpoint: Checkpoint, mask_id: int | None, options: EngineOptions, rank: int = 0, rendezvous: str = ""
) -> Transformer:
    split = Split(rank, options.tp, options.ep)
    split.check(checkpoint.config)
    device = _choose_device(options, rank)
    fp8 = options.quantization == "fp8"
    if fp8:
        _check_fp8(checkpoint, device)
    split.connect(rendezvous, device)
    default_dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    dtype = default_dtype if options.dtype == "auto" else getattr(torch, options.dtype)
    precision = str(dtype).removeprefix("torch.") + " with fp8 experts" * fp8
    log.info("loading %s (%s) on %s in %s", checkpoint.name, checkpoint.family.name, device.type, precision)
    is_random = options.load_format == "random"
    source = RandomSource(checkpoint, mask_id, device) if is_random else SafetensorsSource(checkpoint)
    weights = WeightLoader(checkpoint.config, source, device, dtype, split, fp8).load(mask_id)
    log.info("weights: %.2f GiB%s", weights.nbytes / 2**30, " per rank" * (options.tp > 1))
    return Transformer(checkpoint.config, weights, kernels_for(device), mask_id, split)


def _choose_device(options: EngineOptions, rank: int) -> torch.device:
    gpus = 0 if options.device == "cpu" else torch.cuda.device_count()
    if not gpus:
        if options.device == "cuda":
            raise StartupError("--device cuda: PyTorch sees no CUDA device")
        return torch.device("cpu")
    if options.tp > gpus and not options.ranks_share_gpu:
        raise StartupError(f"--tp {options.tp} needs as many GPUs, but PyTorch sees {gpus}")
    device = torch.device("cuda", 0 if options.ranks_share_gpu else rank)
    torch.cuda.set_device(device)
    return device


def _check_fp8(checkpoint: Checkpoint, device: torch.device) -> None:
    if not checkpoint.config.moe:
        raise StartupError(f"--quantization fp8 applies to experts, and {checkpoint.name} has none")
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 9):
        raise StartupError(
            f"--quantization fp8 needs compute capability 8.9 or more, which {torch.cuda.get_device_name(device)} lacks"
        )


def _largest_step(loop: type[Loop], context_length: int, token_budget: int) -> int:
    return max(token_budget, loop.longest_segment(context_length, MAX_BLOCK_LENGTH))


def _fit_limits(model: Transformer, loop: type[Loop], options: EngineOptions) -> Limits:
    context_length = options.context_length or model.config.max_positions
    budget = options.step_tokens or (8192 if model.device.type == "cuda" else 1024)
    spare = spare_bytes(model, _largest_step(loop, context_length, budget), loop.smooths, options.gpu_memory_fraction)
    spare = int(model.split.gather(torch.tensor([spare], device=model.device)).min())  # all ranks hold every page
    page_bytes = model.cache_bytes_per_slot(loop.smooths) * PAGE_SIZE
    affordable = max(0, spare // page_bytes)
    pages = min(affordable, options.max_running * pages_for(context_length))
    if options.kv_tokens:
        pages = pages_for(options.kv_tokens)
    if not 0 < pages <= affordable:
        raise StartupError(
            f"free memory holds a KV cache of {affordable * PAGE_SIZE} positions, which is too few: "
            "lower --kv-tokens or --step-tokens, or on a GPU raise --gpu-memory-fraction"
        )

    positions = pages * PAGE_SIZE
    if positions < context_length:
        if options.context_length:
            raise StartupError(f"--context-length {context_length} exceeds the KV cache's {positions} positions")
        log.warning("the KV cache limits requests to %d of the model's %d positions", positions, context_length)
    log.info("KV cache: %d positions in %.2f GiB", positions, pages * page_bytes / 2**30)
    return Limits(min(context_length, positions), options.max_running, options.max_waiting, budget, pages)
