"""What a router tells callers of its shards."""

from demask.v1 import inference_pb2 as pb
from demask_common.work import kv_use
from demask_router.pool import ShardPool
from demask_router.prefill import mismatches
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
            problem=shard.problem or _mismatches_of(shard, pool),
            running=shard.load.running,
            waiting=shard.load.waiting,
            kv_use=kv_use(shard.load.free_pages, shard.load.total_pages),
            release=shard.release,
            engine=shard.info.engine,
            role="prefill" if shard.is_prefill else "both",
            packs_weights=shard.packs_weights,
        )
        for shard in pool.shards.values()
    ]


def _mismatches_of(shard: Shard, pool: ShardPool) -> str:
    if not (shard.is_prefill and shard.model):
        return ""
    return "; ".join(mismatches(shard, pool.catalog.shards_of(shard.model)))


def _state_of(shard: Shard, pool: ShardPool) -> str:
    if shard.ready:
        return "ready" if pool.catalog.takes_new_calls(shard) else "outdated"
    if shard.is_paused:
        return "paused"
    if shard.is_asleep:
        return "asleep"
    # If its last report still says ready, a call to it has failed since.
    return "unavailable" if shard.problem or shard.load.ready else "draining"
