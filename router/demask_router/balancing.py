import itertools
import random

from demask_router.shard import Shard


class Balancer:
    def __init__(self, policy: str) -> None:
        self._policy = policy
        self._turns = itertools.count()

    def choose(self, shards: list[Shard]) -> Shard:
        if self._policy == "round-robin":
            return shards[next(self._turns) % len(shards)]
        # Ties fall at random, or every router would pick the same idle shard.
        return min(shards, key=lambda shard: (shard.work, random.random()))
