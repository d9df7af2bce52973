"""`demask tune`."""

from typing import Any

import click

from demask_common.errors import StartupError
from demask_launcher.flags import collect, flags
from demask_shard.engine.options import EngineOptions


@click.command()
@flags(EngineOptions)
def tune(**values: Any) -> None:
    """Find the fastest tiles for a model's experts on this GPU, and keep them for later starts.

    Give the flags that the shard will get. It needs one idle GPU, and reads no weights.
    """
    # These load torch, which the other commands do without.
    from demask_shard.engine.backend_choice import choose_backend
    from demask_shard.models.loading.checkpoint import Checkpoint

    # One rank's share stands for all, so a single GPU will do.
    options = collect(EngineOptions, values | {"ranks_share_gpu": True})
    checkpoint = Checkpoint(options.model, options.revision)
    if not checkpoint.config.moe:
        raise StartupError(f"{checkpoint.name} has no experts, and other products tune themselves")
    backend = choose_backend(checkpoint, options, rank=0)
    if backend.device.type != "cuda" or options.dtype == "float32":
        raise StartupError("there are tiles to tune only on a GPU, and for a dtype of 16 bits")

    from demask_shard.engine.tuning import tune_experts  # CPU builds of torch have no Triton.

    tune_experts(checkpoint, backend, report=click.echo)
