from dataclasses import dataclass, field
from typing import Any

from demask_common.logs import LogOptions
from demask_common.options import option
from demask_shard.engine.options import EngineOptions


@dataclass(frozen=True, kw_only=True)
class ShardOptions(EngineOptions):
    engine: str = option("native", "What runs the model.", choices=("native", "sglang"))
    engine_option: tuple[str, ...] = option(
        (), "KEY=VALUE, an argument of sglang.Engine; repeatable."
    )
    trust_remote_code: bool = option(
        False, "Let SGLang, or the reference of `demask verify`, run code from the checkpoint."
    )
    served_model_name: str | None = option(
        None, "The name that requests use for the model. Default: the hub id or the folder's name."
    )
    preset: str | None = option(
        None, "Recommended settings to start from. Default: by the model's name."
    )
    default_max_tokens: int | None = option(
        None, "The answer's limit when a request gives none.", low=1, high=2**30
    )
    step_timeout: float = option(
        30.0,
        "Seconds after which a step or a silent rank counts as hung, and the shard exits.",
        low=0.1,
    )
    profile_dir: str | None = option(None, "Allows `demask profile`, and is where traces go.")


@dataclass(frozen=True)
class ShardConfig:
    """All that a shard is told."""

    options: ShardOptions
    logs: LogOptions = field(default_factory=LogOptions)
    # These are the operator's changes to the preset's settings.
    defaults: dict[str, Any] = field(default_factory=dict)
