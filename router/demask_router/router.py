"""The path of a call, whatever protocol it came by."""

import time
from collections.abc import AsyncGenerator, Iterable, Iterator
from contextlib import ExitStack, aclosing, contextmanager, nullcontext

import grpc

from demask.errors import DemaskError, Reason
from demask.v1 import inference_pb2 as pb
from demask_common.metrics import RequestRecord
from demask_common.tenants import Tenant
from demask_router.answer import Answer, join_commits
from demask_router.balancing import Balancer, affinity_of
from demask_router.call import MAX_CHOICES, Call, Caller, Deadline
from demask_router.failover import Failover, ModelChangedError, no_ready_shard
from demask_router.infilling.fills import Fills
from demask_router.merging import merge
from demask_router.metrics import RouterMetrics
from demask_router.model import Model
from demask_router.options import RouterOptions
from demask_router.pool import ShardPool
from demask_router.prefill import HeldLoan
from demask_router.scoring import prepare_scoring, score_of
from demask_router.tenancy import Account, apply_terms
from demask_router.turns import Turns
from demask_router.validation import nth_choice, prepare

# Each event comes with the index of its choice.
Events = AsyncGenerator[tuple[int, pb.GenerateStreamResponse], None]


class Router:
    def __init__(self, pool: ShardPool, options: RouterOptions, metrics: RouterMetrics) -> None:
        self.pool = pool
        self.in_flight = 0
        self.draining = False
        self.options = options
        self.most_choices = min(MAX_CHOICES, options.max_requests)  # of one call
        self.metrics = metrics
        self._balancer = Balancer(options.balance)
        self._accounts: dict[str, Account] = {}  # by the tenant's name
        metrics.gauge("in_flight", "Requests being served").set_function(lambda: self.in_flight)
        metrics.gauge("ready_shards", "Shards that take requests").set_function(
            lambda: len(pool.ready_shards())
        )

    def open_accounts(self, tenants: Iterable[Tenant]) -> None:
        for tenant in tenants:
            self._account_of(tenant)

    @contextmanager
    def admitting(self, caller: Caller, places: int = 1) -> Iterator[None]:
        """Holds some of the router's places for requests in flight, and as many of the tenant's."""
        if self.draining:
            message = "this router is shutting down; try again"
            raise DemaskError(grpc.StatusCode.UNAVAILABLE, message, Reason.DRAINING)
        if self.in_flight + places > self.options.max_requests:
            # Batch commands of the first release look for "retry later".
            message = (
                f"the router has {self.in_flight} requests in flight (--max-requests); retry later"
            )
            raise DemaskError(grpc.StatusCode.RESOURCE_EXHAUSTED, message, Reason.OVERLOADED)
        with self._account_of(caller.tenant).holding(caller.tenant, places):
            self.in_flight += places
            try:
                yield
            finally:
                self.in_flight -= places

    def check_tokens(self, caller: Caller) -> None:
        """Raises if the tenant has none left."""
        if not caller.is_let_in:
            self._account_of(caller.tenant).check_tokens(caller.tenant)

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
        caller = call.caller
        caller.span.set(request_id=call.id, choices=call.choices)
        with ExitStack() as held:
            records: list[RequestRecord] = []

            def record_choices(count: int) -> None:
                for index in range(len(records), count):
                    record = caller.record(call.request_id(index))
                    recording = self.metrics.recording(record, call.deadline.remaining())
                    records.append(held.enter_context(recording))

            record_choices(1)  # A call that is refused counts once, however many choices it has.
            held.enter_context(self.admitting(caller, call.choices))
            self.check_tokens(caller)
            self.pool.calls.add(call)
            held.callback(self.pool.calls.remove, call)
            while True:
                model = await self._choose_model(call)
                records[0].model = call.model_name
                with caller.span.child("prepare"):
                    choices = await self._prepare(call, model)
                prompt_tokens = sum(answer.prompt_tokens for answer, _ in choices)
                try:
                    with self._charging(call, prompt_tokens):
                        record_choices(call.choices)
                        streams = [
                            self._relay(index, call, answer, failover, records[index])
                            for index, (answer, failover) in enumerate(choices)
                        ]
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

    def _account_of(self, tenant: Tenant) -> Account:
        if tenant.name not in self._accounts:
            account = self._accounts[tenant.name] = Account()
            self.metrics.add_tenant(tenant.name)
            self.metrics.tenant_in_flight.labels(tenant.name).set_function(
                lambda: account.in_flight
            )
        return self._accounts[tenant.name]

    @contextmanager
    def _charging(self, call: Call, prompt_tokens: int) -> Iterator[None]:
        """Draws the prompts' tokens, and gives them back if the call is refused after all."""
        caller = call.caller
        self.check_tokens(caller)  # Other calls may have drawn while this one was tokenized.
        caller.is_let_in = True
        account = self._account_of(caller.tenant)
        account.draw(caller.tenant, prompt_tokens)
        try:
            yield
        except DemaskError:
            if not call.begun:
                account.draw(caller.tenant, -prompt_tokens)
            raise

    async def _choose_model(self, call: Call) -> Model:
        first = call.requests[0]
        model = await self.model(first.model, call.deadline, first.shard)
        call.model = model
        call.model_name = self.pool.catalog.name_of(model, first.model)
        call.caller.span.set(model=call.model_name)
        return model

    async def _prepare(self, call: Call, model: Model) -> list[tuple[Answer | Fills, Failover]]:
        """Each prompt is tokenized and checked once, before it is copied."""
        if call.scorings:
            prepared = [await prepare_scoring(scoring, model) for scoring in call.scorings]
        else:
            prepared = [await prepare(request, model, call.parts) for request in call.requests]
        call.prompt_ids = [each.given_ids(model.info.mask_id) for each in prepared]

        turns = Turns(self.options.shard_wait) if call.choices > 1 else None
        choices: list[tuple[Answer | Fills, Failover]] = []
        for request, (shared, form, holes) in zip(call.requests, prepared, strict=True):
            apply_terms(call.caller.tenant, shared, model.info)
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
        self,
        index: int,
        call: Call,
        answer: Answer | Fills,
        failover: Failover,
        record: RequestRecord,
    ) -> Events:
        """Runs one choice, on as many shards in turn as it takes."""
        record.model = call.model_name
        record.prompt_tokens = answer.prompt_tokens
        caller = call.caller
        account = self._account_of(caller.tenant)

        def count(event: pb.GenerateStreamResponse) -> None:
            tokens = len(event.commit.token_ids)
            self.metrics.add_block(record, tokens)
            record.cached_tokens = answer.cached_tokens
            account.draw(caller.tenant, tokens)

        loan = HeldLoan()
        has_lost_shard = False
        request = answer.remainder()
        async with aclosing(loan):
            if lender := failover.lender_for(request):
                with caller.span.child("call prefill shard", is_call=True) as span:
                    patience = (
                        call.deadline.wait_until(self.options.prefill_timeout) - time.monotonic()
                    )
                    await loan.take(lender, request, patience, span)
            while not answer.finish_reason:
                with caller.span.child("failover" if has_lost_shard else "choose shard"):
                    shard = await failover.next_shard(request)
                answer.begin_on(shard)
                await loan.hand_to(shard, request)
                turn = failover.turns.on_shard() if failover.turns else nullcontext()
                try:
                    with turn, caller.span.child("call shard", is_call=True) as span:
                        span.set(request_id=record.request_id, shard=shard.address)
                        timeout = failover.deadline.remaining()
                        async with aclosing(shard.generate(request, timeout, span)) as stream:
                            async for progress in stream:
                                await loan.aclose()  # The shard has read the prompt by now.
                                record.stats = progress.stats
                                for event in answer.events(progress):
                                    count(event)
                                    yield index, event
                                if answer.finish_reason:
                                    break
                except DemaskError as error:
                    if isinstance(answer, Answer) and error.field == "grammar":
                        raise answer.grammar_error(error) from None
                    has_lost_shard = failover.record_failure(shard, answer.remainder(), error)
                    if has_lost_shard:
                        self.metrics.failovers.labels(record.model).inc()
                        for event in answer.interrupt():
                            count(event)
                            yield index, event
                    request = answer.remainder()
        ending = answer.ending(failover.moves)
        record.stats = ending.stats
        record.finish_reason = ending.finish_reason
        yield index, pb.GenerateStreamResponse(ending=ending)
