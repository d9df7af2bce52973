"""The path of a request, whatever protocol it came by."""

import time
import uuid
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager, nullcontext

import grpc

from demask.errors import DemaskError
from demask.v1 import inference_pb2 as pb
from demask_common.metrics import Metrics
from demask_router.answer import Answer
from demask_router.balancing import Balancer, affinity_of
from demask_router.failover import Deadline, Failover, ModelChangedError
from demask_router.model import Model
from demask_router.options import RouterOptions
from demask_router.pool import ShardPool
from demask_router.turns import Turns
from demask_router.validation import prepare

Events = AsyncGenerator[pb.GenerateStreamResponse, None]


class Router:
    def __init__(self, pool: ShardPool, options: RouterOptions, metrics: Metrics) -> None:
        self.pool = pool
        self.in_flight = 0
        self.draining = False
        self.options, self.metrics = options, metrics
        self._balancer = Balancer(options.balance)
        self._failovers = metrics.counter("failovers", "Requests moved because their shard failed")
        metrics.gauge("in_flight", "Requests being served").set_function(lambda: self.in_flight)
        metrics.gauge("ready_shards", "Shards that take requests").set_function(
            lambda: len(pool.ready_shards())
        )

    @contextmanager
    def admitting(self) -> Iterator[None]:
        """Holds one of the places for requests in flight."""
        if self.draining:
            raise DemaskError(
                grpc.StatusCode.UNAVAILABLE, "this router is shutting down; try again"
            )
        if self.in_flight >= self.options.max_requests:
            message = (
                f"the router has {self.in_flight} requests in flight (--max-requests); retry later"
            )
            raise DemaskError(grpc.StatusCode.RESOURCE_EXHAUSTED, message)
        self.in_flight += 1
        try:
            yield
        finally:
            self.in_flight -= 1

    async def model(self, timeout: float | None) -> Model:
        give_up_at = Deadline(timeout).wait_until(self.options.shard_wait)
        while self.pool.model is None:
            patience = give_up_at - time.monotonic()
            if patience <= 0 or self.pool.closed:
                raise DemaskError(
                    grpc.StatusCode.UNAVAILABLE, "no shard became ready in time (--shard-wait)"
                )
            await self.pool.changed(patience)
        return self.pool.model

    async def generate(
        self,
        request: pb.GenerateRequest,
        timeout: float | None,
        request_id: str = "",
        turns: Turns | None = None,
    ) -> Events:
        """Yields a request's events, or raises DemaskError.

        Closing the generator cancels the work. The choices of one call share their `turns`.
        """
        request_id = request_id or uuid.uuid4().hex
        with self.metrics.recording(request_id, timeout) as record, self.admitting():
            deadline = Deadline(timeout)
            while not record.finish_reason:
                model = await self.model(deadline.remaining())
                prepared = await prepare(request, model, record.request_id)
                record.prompt_tokens = len(prepared.prompt_ids)
                affinity = affinity_of(request, prepared) if model.info.has_prefix_cache else None
                failover = Failover(
                    self.pool,
                    self._balancer,
                    self.options,
                    pin=request.shard,
                    affinity=affinity,
                    deadline=deadline,
                    turns=turns,
                )
                answer = Answer(request, prepared, model)
                try:
                    async with aclosing(self._relay(answer, failover, deadline, turns)) as events:
                        async for event in events:
                            record.add_tokens(len(event.commit.token_ids))
                            record.cached_tokens = answer.cached_tokens
                            record.steps = event.ending.stats.steps
                            record.finish_reason = event.ending.finish_reason
                            yield event
                except ModelChangedError:
                    # If the caller has seen no token yet, the new model can start afresh.
                    if record.tokens:
                        raise

    async def _relay(
        self, answer: Answer, failover: Failover, deadline: Deadline, turns: Turns | None
    ) -> Events:
        while not answer.finish_reason:
            request = answer.remainder()
            shard = await failover.next_shard(request)
            try:
                with turns.on_shard() if turns else nullcontext():
                    async with aclosing(shard.generate(request, deadline.remaining())) as stream:
                        async for progress in stream:
                            for event in answer.events(progress):
                                yield event
                            if answer.finish_reason:
                                break
            except DemaskError as error:
                if failover.record_failure(shard, answer.remainder(), error):
                    self._failovers.inc()
                    for event in answer.interrupt():
                        yield event
        yield pb.GenerateStreamResponse(ending=answer.ending(shard.address, failover.count))
