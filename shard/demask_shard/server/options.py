from dataclasses import dataclass, field
from typing import Any

from demask_common.errors import StartupError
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


@dataclass(frozen=True, kw_only=True)
class NodeOptions:
    """How one shard spreads over several hosts."""

    nnodes: int = option(1, "Hosts over which the ranks of --tp are spread evenly.", low=1, high=64)
    node_rank: int = option(0, "This host's number among them. Routers talk to node 0.", low=0)
    dist_init_addr: str | None = option(None, "HOST:PORT of node 0, where the others join it.")
    dist_key: str | None = option(None, "A key that every node must have to join.", secret=True)
    node_timeout: float = option(
        10.0, "Seconds of silence after which a node counts as cut off.", low=1, high=86400
    )

    def check(self, shard: ShardOptions) -> None:
        if self.node_rank >= self.nnodes:
            raise StartupError(f"--node-rank {self.node_rank} must be below --nnodes {self.nnodes}")
        if self.nnodes == 1:
            if self.dist_init_addr:
                raise StartupError("--dist-init-addr needs --nnodes of 2 or more")
            return
        if shard.engine != "native":
            raise StartupError("--nnodes needs --engine native")
        if shard.tp % self.nnodes:
            raise StartupError(
                f"--nnodes {self.nnodes} must divide --tp {shard.tp}, which counts all nodes' ranks"
            )
        host, _, port = (self.dist_init_addr or "").rpartition(":")
        if not (host and "/" not in host and port.isdecimal() and 0 < int(port) < 65536):
            raise StartupError("--nnodes needs --dist-init-addr, as node 0's HOST:PORT")

    @property
    def leader(self) -> tuple[str, int]:
        """Node 0's host and port."""
        host, _, port = (self.dist_init_addr or "").rpartition(":")
        return host.strip("[]"), int(port)


@dataclass(frozen=True)
class ShardConfig:
    """All that a shard is told."""

    options: ShardOptions
    logs: LogOptions = field(default_factory=LogOptions)
    # These are the operator's changes to the preset's settings.
    defaults: dict[str, Any] = field(default_factory=dict)
    nodes: NodeOptions = field(default_factory=NodeOptions)

    @property
    def ranks_per_node(self) -> int:
        return self.options.tp // self.nodes.nnodes

    def ranks_of(self, node_rank: int) -> range:
        return range(node_rank * self.ranks_per_node, (node_rank + 1) * self.ranks_per_node)
