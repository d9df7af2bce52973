"""How much memory the weights and the largest step leave for the KV cache."""

from collections.abc import Sequence
from pathlib import Path

import psutil
import torch

from demask_shard.models.model import Model
from demask_shard.running.runner import CudaRunner
from demask_shard.running.warm_up import warm_up
from demask_shard.step.controls import Measure
from demask_shard.step.pages import PAGE_SIZE

CPU_SHARE = 0.25  # of free host memory, which other processes need too


def spare_bytes(
    model: Model,
    largest_step: int,
    keeps_embeddings: bool,
    measures: Sequence[Measure],
    gpu_fraction: float,
) -> int:
    """What the cache may take on the rank that has least, since all hold as many pages."""
    backend = model.backend
    if backend.device.type == "cuda":
        spare = _spare_gpu_bytes(model, largest_step, keeps_embeddings, measures, gpu_fraction)
    else:
        spare = int(free_host_bytes() * CPU_SHARE / backend.group.ranks_per_node)
    return int(backend.group.all_gather(torch.tensor([spare], device=backend.device)).min())


def _spare_gpu_bytes(
    model: Model,
    largest_step: int,
    keeps_embeddings: bool,
    measures: Sequence[Measure],
    fraction: float,
) -> int:
    runner = CudaRunner(model, model.new_cache(PAGE_SIZE, keeps_embeddings))
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    warm_up(runner, largest_step, measures)
    step_bytes = torch.cuda.max_memory_reserved() - before

    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    # Graphs keep one step's worth to themselves, and a step that fits no graph needs its own.
    return int(free - (1 - fraction) * total - 2 * step_bytes)


def free_host_bytes() -> int:
    """In a container, psutil sees the whole host, but the cgroup's limit ends the process."""
    free = psutil.virtual_memory().available
    try:
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
    except (OSError, ValueError):  # There is no cgroup, or its limit is "max".
        return free
    return min(free, limit - psutil.Process().memory_info().rss)
