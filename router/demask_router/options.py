from dataclasses import dataclass

from demask_common.options import option


@dataclass(frozen=True, kw_only=True)
class RouterOptions:
    shard_wait: float = option(30.0, "Seconds that a request waits when no shard is ready.", low=0, high=86400)
