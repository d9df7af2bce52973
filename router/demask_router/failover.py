"""Which shard a request tries next, and when it gives up."""

import logging
import time

import grpc

from demask.errors import DemaskError, invalid
from demask.v1 import shard_pb2
from demask_common.checks import check_fit
from demask_router.balancing import Balancer
from demask_router.options import RouterOptions
from demask_router.pool import ShardPool
from demask_router.shard import Shard
from demask_router.turns import RETRY_FULL_SECONDS, Turns

log = logging.getLogger(__name__)

Code = grpc.StatusCode
BROKEN = (Code.UNAVAILABLE, Code.CANCELLED, Code.UNKNOWN)  # how the death of a shard shows
# Waiting ends this many seconds before the deadline, so that the caller learns the cause.
DEADLINE_MARGIN = 0.05


class ModelChangedError(DemaskError):
    def __init__(self) -> None:
        super().__init__(
            Code.UNAVAILABLE,
            "the shards now serve another model than the one that began this answer",
        )


class Deadline:
    def __init__(self, timeout: float | None) -> None:
        self._at = None if timeout is None else time.monotonic() + timeout

    def remaining(self) -> float | None:
        return None if self._at is None else max(0.0, self._at - time.monotonic())

    def wait_until(self, patience: float) -> float:
        latest = time.monotonic() + patience
        return latest if self._at is None else min(latest, self._at - DEADLINE_MARGIN)


class Failover:
    """Chooses a shard for one request, and another one each time that a shard fails or refuses.

    If two shards in a row die under a request with no progress between, the request may be what
    kills them. Such a suspect is not sent to the last ready shard. It waits for a second one.
    """

    def __init__(
        self,
        pool: ShardPool,
        balancer: Balancer,
        options: RouterOptions,
        *,
        pin: str,
        affinity: bytes | None,
        deadline: Deadline,
        turns: Turns | None = None,
    ) -> None:
        if pin and pin not in pool.shards:
            addresses = ", ".join(pool.shards)
            raise invalid(
                f"shard must be one of this router's ({addresses:.400}), not {pin!r:.80}", "shard"
            )
        self.count = 0  # This is how many times the request has moved because its shard failed.
        self._pool = pool
        self._balancer = balancer
        self._options = options
        self._pin = pin
        self._affinity = affinity
        self._deadline = deadline
        self._turns = turns
        self._full: dict[Shard, DemaskError] = {}
        self._give_up_at: float | None = None
        self._failed_at_length: int | None = None
        self._suspect = False
        # The shards are counted now, because those that die may leave the pool.
        self._has_peers = len(pool.shards) > 1

    async def next_shard(self, request: shard_pb2.ShardGenerateRequest) -> Shard:
        if self._give_up_at is None:
            self._give_up_at = self._deadline.wait_until(self._options.shard_wait)
        while True:
            self._check_router(request)
            ready = self._usable_shards(request)
            candidates = [shard for shard in ready if shard not in self._full]
            if candidates:
                return self._balancer.choose(candidates, request, self._affinity)
            if ready and self._turns and self._turns.worth_waiting():
                await self._turns.wait()
                self._give_up_at = self._deadline.wait_until(self._options.shard_wait)
                self._full.clear()
                continue
            patience = self._give_up_at - time.monotonic()
            # A new request is refused at once when all shards are full. One that has moved was
            # already admitted, so it waits for room.
            if ready and (not self.count or patience <= 0):
                raise self._full[ready[0]]
            if patience <= 0:
                raise DemaskError(Code.UNAVAILABLE, self._why_none(request))
            await self._pool.changed(min(patience, RETRY_FULL_SECONDS) if ready else patience)
            self._full.clear()

    def record_failure(
        self, shard: Shard, request: shard_pb2.ShardGenerateRequest, error: DemaskError
    ) -> bool:
        """Returns whether the error counts as a failover. Raises if the request must not go on.

        `request` is the part that is not committed yet.
        """
        self._check_router(request)
        if error.code == Code.RESOURCE_EXHAUSTED:
            self._full[shard] = error
            return False
        if error.code not in (*BROKEN, Code.FAILED_PRECONDITION):
            raise error
        shard.ready = False  # until its next report says otherwise
        if error.code == Code.FAILED_PRECONDITION:
            return False

        details = {
            "request_id": request.request_id,
            "shard": shard.address,
            "failovers": self.count,
        }
        log.warning("a shard failed under a request", extra={"fields": details})
        if self.count >= self._options.max_failovers:
            message = (
                f"request {request.request_id} lost {self.count + 1} shard(s), "
                "and --max-failovers is spent"
            )
            raise DemaskError(Code.UNAVAILABLE, message)
        self.count += 1
        self._suspect = self._failed_at_length == len(request.prompt_ids)
        self._failed_at_length = len(request.prompt_ids)
        self._give_up_at = None
        self._full.clear()
        return True

    def _check_router(self, request: shard_pb2.ShardGenerateRequest) -> None:
        if self._pool.closed:
            raise DemaskError(
                Code.UNAVAILABLE,
                "the router shut down before the answer was complete (--drain-timeout)",
            )
        if self._pool.model and self._pool.model.fingerprint != request.fingerprint:
            raise ModelChangedError

    def _usable_shards(self, request: shard_pb2.ShardGenerateRequest) -> list[Shard]:
        """Raises the engine's refusal if no shard could ever take the request."""
        able = []
        refusal = None
        for shard in self._pool.shards.values():
            if self._pin and shard.address != self._pin:
                continue
            if not shard.description or shard.description.fingerprint != request.fingerprint:
                continue
            try:
                check_fit(request, shard.description.model)
            except DemaskError as error:
                refusal = error
            else:
                able.append(shard)
        if refusal and not able and not self.count:
            raise refusal

        ready = [shard for shard in able if shard.ready]
        spare_the_last = self._suspect and self._has_peers and not self._pin
        if spare_the_last and len(ready) == 1:
            return []
        return ready

    def _why_none(self, request: shard_pb2.ShardGenerateRequest) -> str:
        if self._suspect and self._pool.ready_shards():
            return (
                f"two shards failed under request {request.request_id}, "
                "so it is kept from the last that is ready"
            )
        if self._pin:
            return f"shard {self._pin} did not become ready in time (--shard-wait)"
        return "no shard became ready in time (--shard-wait)"
