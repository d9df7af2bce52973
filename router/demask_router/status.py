"""What a router tells callers of its shards."""

from demask.v1 import inference_pb2 as pb
from demask_common.work import kv_use
from demask_router.pool import ShardPool
from demask_router.shard import Shard


def shard_infos(pool: ShardPool) -> list[pb.ShardInfo]:
    return [
        pb.ShardInfo(
            address=shard.address,
            ready=pool.catalog.takes_new_calls(shard),
            requests=shard.requests,
            work=shard.work,
            model=shard.name,
            weights_version=shard.info.weights_version,
            asleep=shard.is_asleep,
            state=_state_of(shard, pool),
            problem=shard.problem,
            running=shard.load.running,
            waiting=shard.load.waiting,
            kv_use=kv_use(shard.load.free_pages, shard.load.total_pages),
            release=shard.release,
            engine=shard.info.engine,
        )
        for shard in pool.shards.values()
    ]


def _state_of(shard: Shard, pool: ShardPool) -> str:
    if shard.ready:
        return "ready" if pool.catalog.takes_new_calls(shard) else "outdated"
    if shard.is_paused:
        return "paused"
    if shard.is_asleep:
        return "asleep"
    has_refused_a_call = shard.load.ready  # Its next report, or its silence, will say more.
    return "unavailable" if shard.problem or has_refused_a_call else "draining"
