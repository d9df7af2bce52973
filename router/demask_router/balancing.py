"""Which of the ready shards gets a request."""

import hashlib
import itertools
import random
from array import array

from demask.v1 import inference_pb2, shard_pb2
from demask_common.work import prefill_work
from demask_router.shard import Shard

AFFINITY_TOKENS = 64  # a shorter prompt has too little to gain from a prefix cache
# A shard's work may be this many times the mean, and it still gets the prompts that it is home to.
IMBALANCE = 1.25


def affinity_of(
    request: inference_pb2.GenerateRequest, prepared: shard_pb2.ShardGenerateRequest
) -> bytes | None:
    """A digest that is equal for requests which are likely to share a cached prefix.

    It covers what stays the same as a prompt grows: a chat up to its first user turn, or the start
    of a text. It also covers the salt, because requests with different salts share nothing.
    """
    if len(prepared.prompt_ids) < AFFINITY_TOKENS:
        return None
    roles = [message.role for message in request.chat.messages]
    if "user" in roles:
        first_turns = request.chat.messages[: roles.index("user") + 1]
        opening = b"".join(turn.SerializeToString() for turn in first_turns)
    else:
        opening = array("i", prepared.prompt_ids[:AFFINITY_TOKENS]).tobytes()
    digest = hashlib.sha256(opening).digest()
    if not prepared.cache_salt:
        return digest
    return hashlib.sha256(digest + prepared.cache_salt.encode()).digest()


class Balancer:
    def __init__(self, policy: str) -> None:
        self._policy = policy
        self._turns = itertools.count()

    def choose(
        self, shards: list[Shard], request: shard_pb2.ShardGenerateRequest, affinity: bytes | None
    ) -> Shard:
        if self._policy == "round-robin":
            return shards[next(self._turns) % len(shards)]
        if affinity is None:
            # Ties fall at random, or every router would pick the same idle shard.
            return min(shards, key=lambda shard: (shard.work, random.random()))

        # Every router ranks the shards alike for one affinity, without keeping anything. The first
        # that is not too busy wins, and the prefill that it may save counts in its favour.
        new_work = shards[0].work_of(request)  # It is the same on all, as they serve one model.
        mean_work = (sum(shard.work for shard in shards) + new_work) / len(shards)
        limit = IMBALANCE * mean_work + prefill_work(len(request.prompt_ids))

        def rank(shard: Shard) -> tuple[bool, bytes]:
            too_busy = shard.work >= limit
            return too_busy, hashlib.sha256(affinity + shard.address.encode()).digest()

        return min(shards, key=rank)
