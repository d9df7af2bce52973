"""`demask tune`."""

from typing import Any

import click

from demask_common.errors import StartupError
from demask_launcher.flags import flags
from demask_shard.engine.options import EngineOptions

SHAPING = ("model", "revision", "dtype", "quantization", "pack_weights", "tp", "ep")


@click.command()
@flags(EngineOptions, only=SHAPING)
def tune(**values: Any) -> None:
    """Find the fastest tiles for a model's experts on this GPU, and keep them for later starts.

    Give these flags as the shard will get them. It needs one idle GPU, and reads no weights.
    """
    # These load torch, which the other commands do without.
    from demask_shard.engine.backend_choice import choose_backend
    from demask_shard.engine.device import count_gpus
    from demask_shard.engine.model_setup import explaining_out_of_memory
    from demask_shard.models.loading.checkpoint import Checkpoint
    from demask_shard.parallel.group import Group

    if not count_gpus():
        raise StartupError("tuning needs a GPU, and PyTorch sees none")
    from demask_shard.engine.tuning import tune_experts  # CPU builds of torch have no Triton.

    # One rank's share stands for all, so a single GPU will do.
    options = EngineOptions(**values, ranks_share_gpu=True)
    if options.dtype == "float32":
        raise StartupError("--dtype float32 has a single tile, so there is nothing to tune")
    checkpoint = Checkpoint(options.model, options.revision)
    if not checkpoint.config.moe:
        raise StartupError(f"{checkpoint.name} has no experts, so there is nothing to tune")
    with explaining_out_of_memory(checkpoint):
        tune_experts(
            checkpoint,
            choose_backend(checkpoint, options, Group(size=options.tp)),
            report=click.echo,
        )
