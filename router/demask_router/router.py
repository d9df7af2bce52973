"""The path of a call, whatever protocol it came by."""

import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import ExitStack, aclosing, contextmanager, nullcontext

import grpc

from demask.errors import DemaskError, Reason
from demask.v1 import inference_pb2 as pb
from demask_common.metrics import Metrics, RequestRecord
from demask_router.answer import Answer, join_commits
from demask_router.balancing import Balancer, affinity_of
from demask_router.call import MAX_CHOICES, Call, Deadline
from demask_router.failover import Failover, ModelChangedError, no_ready_shard
from demask_router.infilling.fills import Fills
from demask_router.merging import merge
from demask_router.model import Model
from demask_router.options import RouterOptions
from demask_router.pool import ShardPool
from demask_router.scoring import prepare_scoring, score_of
from demask_router.turns import Turns
from demask_router.validation import nth_choice, prepare

# Each event comes with the index of its choice.
Events = AsyncGenerator[tuple[int, pb.GenerateStreamResponse], None]


class Router:
    def __init__(self, pool: ShardPool, options: RouterOptions, metrics: Metrics) -> None:
        self.pool = pool
        self.in_flight = 0
        self.draining = False
        self.options = options
        self.most_choices = min(MAX_CHOICES, options.max_requests)  # of one call
        self.metrics = metrics
        self._balancer = Balancer(options.balance)
        self._failovers = metrics.counter("failovers", "Requests moved because their shard failed")
        metrics.gauge("in_flight", "Requests being served").set_function(lambda: self.in_flight)
        metrics.gauge("ready_shards", "Shards that take requests").set_function(
            lambda: len(pool.ready_shards())
        )

    @contextmanager
    def admitting(self, places: int = 1) -> Iterator[None]:
        """Holds some of the places for requests in flight."""
        if self.draining:
            message = "this router is shutting down; try again"
            raise DemaskError(grpc.StatusCode.UNAVAILABLE, message, Reason.DRAINING)
        if self.in_flight + places > self.options.max_requests:
            # Batch commands of the first release look for the last two words.
            message = (
                f"the router has {self.in_flight} requests in flight (--max-requests); retry later"
            )
            raise DemaskError(grpc.StatusCode.RESOURCE_EXHAUSTED, message, Reason.OVERLOADED)
        self.in_flight += places
        try:
            yield
        finally:
            self.in_flight -= places

    async def model(self, name: str, deadline: Deadline, pin: str = "") -> Model:
        """The model for a call that gives this name or none, and may be pinned to a shard."""
        give_up_at = deadline.wait_until(self.options.shard_wait)
        while True:
            model = self.pool.choose_model(name, pin)
            if model:
                return model
            patience = give_up_at - time.monotonic()
            if patience <= 0 or self.pool.closed:
                raise no_ready_shard(pin)
            await self.pool.changed(patience)

    async def generate(self, call: Call) -> Events:
        """Yields the events of a call's choices, or raises DemaskError.

        Closing the generator cancels the work.
        """
        with ExitStack() as held:
            records: list[RequestRecord] = []

            def record_choices(count: int) -> None:
                for index in range(len(records), count):
                    timeout = call.deadline.remaining()
                    recording = self.metrics.recording(call.request_id(index), timeout)
                    records.append(held.enter_context(recording))

            record_choices(1)  # A call that is refused counts once, however many choices it has.
            held.enter_context(self.admitting(call.choices))
            self.pool.calls.add(call)
            held.callback(self.pool.calls.remove, call)
            while True:
                choices = await self._prepare(call)
                record_choices(call.choices)
                streams = [
                    self._relay(index, answer, failover, records[index])
                    for index, (answer, failover) in enumerate(choices)
                ]
                try:
                    async with aclosing(merge(streams)) as events:
                        async for event in events:
                            call.begun = True
                            yield event
                    return
                except ModelChangedError:
                    # If the caller has seen nothing yet, another model can start afresh.
                    if call.begun:
                        raise
                    call.earlier_crashes = max(failover.crashes for _, failover in choices)

    async def score(self, call: Call) -> list[pb.ScoreResponse]:
        return [score_of(reply) for reply in await self.whole_replies(call)]

    async def whole_replies(self, call: Call) -> list[pb.GenerateResponse]:
        """One for each ending, in the order of the choices."""
        commits: list[list[pb.Commit]] = [[] for _ in range(call.choices)]
        replies: list[list[pb.GenerateResponse]] = [[] for _ in range(call.choices)]
        async with aclosing(self.generate(call)) as events:
            async for index, event in events:
                if event.HasField("ending"):
                    reply = join_commits(commits[index])
                    reply.ending.CopyFrom(event.ending)
                    replies[index].append(reply)
                    commits[index] = []
                else:
                    commits[index].append(event.commit)
        return [reply for of_choice in replies for reply in of_choice]

    async def _prepare(self, call: Call) -> list[tuple[Answer | Fills, Failover]]:
        """Chooses the model. Each prompt is tokenized and checked once, before it is copied."""
        first = call.requests[0]
        model = await self.model(first.model, call.deadline, first.shard)
        call.model = model
        call.model_name = self.pool.catalog.name_of(model, first.model)
        if call.scorings:
            prepared = [await prepare_scoring(scoring, model) for scoring in call.scorings]
        else:
            prepared = [await prepare(request, model, call.parts) for request in call.requests]
        call.prompt_ids = [each.given_ids(model.info.mask_id) for each in prepared]

        turns = Turns(self.options.shard_wait) if call.choices > 1 else None
        choices: list[tuple[Answer | Fills, Failover]] = []
        for request, (shared, form, holes) in zip(call.requests, prepared, strict=True):
            affinity = affinity_of(request, shared) if model.info.has_prefix_cache else None
            for number in range(call.n):
                own = nth_choice(shared, number, call.request_id(len(choices)))
                failover = Failover(
                    call, self.pool, self._balancer, self.options, affinity=affinity, turns=turns
                )
                if holes:
                    choices.append((Fills(request, own, holes, model, call.model_name), failover))
                else:
                    choices.append((Answer(request, own, form, model, call.model_name), failover))
        return choices

    async def _relay(
        self, index: int, answer: Answer | Fills, failover: Failover, record: RequestRecord
    ) -> Events:
        """Runs one choice, on as many shards in turn as it takes."""
        record.prompt_tokens = answer.prompt_tokens
        while not answer.finish_reason:
            request = answer.remainder()
            shard = await failover.next_shard(request)
            answer.begin_on(shard)
            try:
                with failover.turns.on_shard() if failover.turns else nullcontext():
                    timeout = failover.deadline.remaining()
                    async with aclosing(shard.generate(request, timeout)) as stream:
                        async for progress in stream:
                            for event in answer.events(progress):
                                record.add_tokens(len(event.commit.token_ids))
                                record.cached_tokens = answer.cached_tokens
                                yield index, event
                            if answer.finish_reason:
                                break
            except DemaskError as error:
                if isinstance(answer, Answer) and error.field == "grammar":
                    raise answer.grammar_error(error) from None
                if failover.record_failure(shard, answer.remainder(), error):
                    self._failovers.inc()
                    for event in answer.interrupt():
                        record.add_tokens(len(event.commit.token_ids))
                        yield index, event
        ending = answer.ending(failover.moves)
        record.steps = ending.stats.steps
        record.finish_reason = ending.finish_reason
        yield index, pb.GenerateStreamResponse(ending=ending)
