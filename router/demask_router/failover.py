"""Which shard a request tries next, and when it gives up."""

import logging
import time

import grpc

from demask.errors import DemaskError, Reason
from demask.v1 import shard_pb2
from demask_common.checks import check_fit
from demask_router.balancing import Balancer
from demask_router.call import Call
from demask_router.options import RouterOptions
from demask_router.pool import ShardPool
from demask_router.prefill import usable_lenders
from demask_router.shard import Shard
from demask_router.turns import RETRY_FULL_SECONDS, Turns

log = logging.getLogger(__name__)

Code = grpc.StatusCode
BROKEN = (Code.UNAVAILABLE, Code.CANCELLED, Code.UNKNOWN)  # how the death of a shard shows


class ModelChangedError(DemaskError):
    def __init__(self) -> None:
        super().__init__(
            Code.UNAVAILABLE,
            "the shards now serve another model than the one that began this answer",
            Reason.NO_READY_SHARD,
        )


def no_ready_shard(pin: str) -> DemaskError:
    subject = f"shard {pin} did not become" if pin else "no shard became"
    message = f"{subject} ready in time (--shard-wait)"
    return DemaskError(Code.UNAVAILABLE, message, Reason.NO_READY_SHARD)


class Failover:
    """Chooses a shard for one request, and another one each time that a shard fails or refuses.

    If two shards in a row crash under a request with no progress between, the request may be what
    kills them. Such a suspect is not sent to the last ready shard. It waits for a second one.
    """

    def __init__(
        self,
        call: Call,
        pool: ShardPool,
        balancer: Balancer,
        options: RouterOptions,
        *,
        affinity: bytes | None,
        turns: Turns | None,
    ) -> None:
        assert call.model
        self.crashes = call.earlier_crashes  # of shards, under this request
        self.moves = self.crashes  # These also include the moves from shards that drained.
        self.deadline = call.deadline
        self.turns = turns
        self._call = call
        self._model = call.model
        self._pin = call.requests[0].shard
        self._pool = pool
        self._balancer = balancer
        self._options = options
        self._affinity = affinity
        self._full: dict[Shard, DemaskError] = {}
        self._give_up_at: float | None = None
        self._crashed_at_length: int | None = None
        self._suspect = False
        # The shards are counted now, because those that die may leave the pool.
        shards = pool.catalog.shards_of(self._model)
        self._has_peers = sum(not shard.is_prefill for shard in shards) > 1

    def lender_for(self, request: shard_pb2.ShardGenerateRequest) -> Shard | None:
        """The prefill shard that should read the request's prompt, if any should."""
        is_long = len(request.prompt_ids) >= self._options.prefill_min_tokens
        if not is_long or self._pin or request.HasField("scoring"):
            return None
        lenders = usable_lenders(self._pool.catalog.shards_of(self._model))
        lenders = [each for each in lenders if each.info.context_length > len(request.prompt_ids)]
        return self._balancer.choose(lenders, request, self._affinity) if lenders else None

    async def next_shard(self, request: shard_pb2.ShardGenerateRequest) -> Shard:
        if self._give_up_at is None:
            self._give_up_at = self.deadline.wait_until(self._options.shard_wait)
        while True:
            self._check_router()
            ready = self._usable_shards(request)
            candidates = [shard for shard in ready if shard not in self._full]
            if candidates:
                return self._balancer.choose(candidates, request, self._affinity)
            if not ready:
                self._check_model()
            if ready and self.turns and self.turns.worth_waiting():
                await self.turns.wait()
                self._give_up_at = self.deadline.wait_until(self._options.shard_wait)
                self._full.clear()
                continue
            if not ready and self._is_behind_a_pause():
                # No shard may await a call that awaits another, or two pauses could deadlock.
                for shard in self._pool.catalog.shards_of(self._model):
                    shard.stop_awaiting(self._call)
                # A pause lasts as long as the running answers, so --shard-wait does not count.
                self._call.has_sat_out_a_pause = True
                await self._pool.changed(RETRY_FULL_SECONDS)
                self._give_up_at = self.deadline.wait_until(self._options.shard_wait)
                self._full.clear()
                continue
            patience = self._give_up_at - time.monotonic()
            if ready and (patience <= 0 or not self._waits_for_room()):
                raise self._full[ready[0]]
            if patience <= 0:
                raise self._why_none(request)
            await self._pool.changed(min(patience, RETRY_FULL_SECONDS) if ready else patience)
            self._full.clear()

    def record_failure(
        self, shard: Shard, request: shard_pb2.ShardGenerateRequest, error: DemaskError
    ) -> bool:
        """Returns whether the request has to move, as opposed to having been refused.

        Raises if it must not go on. `request` is the part that is not committed yet.
        """
        self._check_router()
        if error.code == Code.RESOURCE_EXHAUSTED:
            # A shard of an older release gives no reason.
            self._full[shard] = DemaskError(error.code, error.message, Reason.OVERLOADED)
            return False
        if error.code not in (*BROKEN, Code.FAILED_PRECONDITION):
            raise error
        # These hold until its next report says otherwise.
        shard.ready = False
        shard.stop_awaiting(self._call)
        if error.code == Code.FAILED_PRECONDITION:
            return False

        if error.reason != Reason.DRAINING:
            self._record_crash(shard, request)
        self.moves += 1
        self._give_up_at = None
        self._full.clear()
        return True

    def _record_crash(self, shard: Shard, request: shard_pb2.ShardGenerateRequest) -> None:
        details = {
            "request_id": request.request_id,
            "shard": shard.address,
            "failovers": self.moves,
        }
        log.warning("a shard failed under a request", extra={"fields": details})
        self.crashes += 1
        if self.crashes > self._options.max_failovers:
            message = (
                f"request {request.request_id} lost {self.crashes} shard(s), "
                "and --max-failovers is spent"
            )
            raise DemaskError(Code.UNAVAILABLE, message, Reason.SHARDS_FAILED)
        self._suspect = self._crashed_at_length == len(request.prompt_ids)
        self._crashed_at_length = len(request.prompt_ids)

    def _check_router(self) -> None:
        if self._pool.closed:
            message = "the router shut down before the answer was complete (--drain-timeout)"
            raise DemaskError(Code.UNAVAILABLE, message, Reason.DRAINING)

    def _waits_for_room(self) -> bool:
        """A new request is refused at once when all shards are full, unless an update is the cause.

        Shards pause and resume one by one, and the calls that waited all arrive together. A request
        that has moved was already admitted.
        """
        names = self._model.names
        some_pause = any(
            each.is_paused and each.name in names for each in self._pool.shards.values()
        )
        return bool(self.moves) or some_pause or self._call.has_sat_out_a_pause

    def _is_behind_a_pause(self) -> bool:
        return self.deadline.remaining() != 0 and any(
            shard.is_paused and not shard.awaits(self._call) and self._pin in ("", shard.address)
            for shard in self._pool.catalog.shards_of(self._model)
        )

    def _check_model(self) -> None:
        """Raises if waiting for a shard of this model is pointless."""
        catalog = self._pool.catalog
        if self._model not in catalog:
            raise ModelChangedError
        if self._call.begun or (self._pin and self._pin not in self._pool.shards):
            return
        other = self._pool.choose_model(self._call.requests[0].model, self._pin)
        if other and other is not self._model and catalog.is_ready(other):
            raise ModelChangedError
        if catalog.is_outdated(self._model):
            raise ModelChangedError

    def _usable_shards(self, request: shard_pb2.ShardGenerateRequest) -> list[Shard]:
        """Raises a shard's refusal if a new request fits none of them."""
        able = []
        refusals: dict[bytes, DemaskError | None] = {}  # Shards that are alike are checked once.
        for shard in self._pool.catalog.shards_of(self._model):
            if self._pin and shard.address != self._pin:
                continue
            if shard.info_key not in refusals:
                refusals[shard.info_key] = _refusal(shard, request)
            if not refusals[shard.info_key]:
                able.append(shard)
        if refusals and not able and not self.moves:
            raise next(filter(None, refusals.values()))

        ready = [shard for shard in able if shard.ready or shard.awaits(self._call)]
        # A prefill shard decodes only when nothing else can.
        ready = [shard for shard in ready if not shard.is_prefill] or ready
        spare_the_last = self._suspect and self._has_peers and not self._pin
        if spare_the_last and len(ready) == 1:
            return []
        return ready

    def _why_none(self, request: shard_pb2.ShardGenerateRequest) -> DemaskError:
        if any(shard.is_asleep for shard in self._pool.catalog.shards_of(self._model)):
            message = "the model's shards are asleep, and were not woken in time (--shard-wait)"
            return DemaskError(Code.UNAVAILABLE, message, Reason.NO_READY_SHARD)
        if self._pin or not self._pool.catalog.is_ready(self._model):
            return no_ready_shard(self._pin)
        if self._suspect:
            message = (
                f"two shards failed under request {request.request_id}, "
                "so it is kept from the last that is ready"
            )
            return DemaskError(Code.UNAVAILABLE, message, Reason.SHARDS_FAILED)
        message = "no shard that can take this request became ready in time (--shard-wait)"
        return DemaskError(Code.UNAVAILABLE, message, Reason.NO_READY_SHARD)


def _refusal(shard: Shard, request: shard_pb2.ShardGenerateRequest) -> DemaskError | None:
    try:
        check_fit(request, shard.info)
    except DemaskError as error:
        return error
    return None
