"""Whether a shard can exchange pages with others, and what `--role prefill` needs."""

from importlib.util import find_spec

from demask.v1.group_pb2 import TransferOrder
from demask_common.errors import StartupError
from demask_shard.decoding.loops import LOOPS
from demask_shard.engine.engine import Engine
from demask_shard.models.layers.backend import Backend
from demask_shard.models.loading.checkpoint import Checkpoint
from demask_shard.server.options import ShardOptions


def check_role(checkpoint: Checkpoint, options: ShardOptions) -> None:
    obstacle = _obstacle(checkpoint, options)
    if options.role == "prefill" and obstacle:
        raise StartupError(f"--role prefill cannot work, because {obstacle}", flags=["--role"])


def start_lending(engine: Engine) -> None:
    """All ranks must call this together. It finds a broken NIXL before any request does."""
    try:
        engine.runner.transfers.obey(TransferOrder(share=True))
    except Exception as error:
        raise StartupError(f"NIXL cannot start: {error}. Check any UCX_ variables") from None


def page_layout(checkpoint: Checkpoint, options: ShardOptions, backend: Backend) -> dict[str, str]:
    """As in DescribeResponse. Shards with one fingerprint can differ in nothing else."""
    if _obstacle(checkpoint, options):
        return {}
    # Routers compare these keys among shards, so rewording one would part two releases.
    return {
        "--tp over --dp-attention": str(backend.split.attention_ranks),
        "--dtype": str(backend.dtype).removeprefix("torch."),
        "--device": backend.device.type,
    }


def _obstacle(checkpoint: Checkpoint, options: ShardOptions) -> str | None:
    if not LOOPS[checkpoint.family.loop].exact_cache:
        return f"{checkpoint.name} has full attention, where a prompt's KV changes with every step"
    if checkpoint.config.gemma:
        return f"{checkpoint.name} has sliding layers, whose pages cannot be lent"
    if not options.prefix_cache:
        return "--no-prefix-cache leaves pages without names"
    if not find_spec("nixl"):
        return "NIXL is not installed; it comes with the extra demask[nixl]"
    return None
