"""Sizes the KV cache from the memory that the weights and the largest step leave."""

from pathlib import Path

import psutil
import torch

from demask_shard.decoding.segment import Segment
from demask_shard.engine.pages import pages_for
from demask_shard.engine.plan import Placement, pack
from demask_shard.engine.runner import CudaRunner, Runner
from demask_shard.kernels.batch import PAGE_SIZE
from demask_shard.models.transformer import Transformer

CPU_SHARE = 0.25  # of free host memory, which other processes need too


def spare_bytes(model: Transformer, largest_step: int, smoothing: bool, gpu_fraction: float) -> int:
    """How much memory the cache may take."""
    if model.device.type != "cuda":
        return int(_free_host_bytes() * CPU_SHARE / model.split.ranks)
    runner = CudaRunner(model, model.new_cache(PAGE_SIZE, smoothing))
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    warm_up(runner, largest_step)
    step_bytes = torch.cuda.max_memory_reserved() - before
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    # Graphs keep one step's worth to themselves, and a step that fits no graph needs its own.
    return int(free - (1 - gpu_fraction) * total - 2 * step_bytes)


def warm_up(runner: Runner, tokens: int) -> None:
    """Runs steps of that size in which every row is predicted, once for each way through the head. It uses page 0."""
    length, count = min(PAGE_SIZE, runner.model.config.max_positions), pages_for(tokens)
    for temperature, keeps in [(0.0, False), (1.0, runner.cache.kept is not None)]:
        segment = Segment(0, [0] * length, range(length), temperature, keeps=keeps)
        runner.run(pack([segment] * count, [Placement.on([0], length)] * count, runner.model.tile_tokens))


def _free_host_bytes() -> int:
    """In a container, psutil sees the whole host; the cgroup's limit is what ends the process."""
    free = psutil.virtual_memory().available
    try:
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
    except (OSError, ValueError):  # no cgroup, or "max"
        return free
    return min(free, limit - psutil.Process().memory_info().rss)
