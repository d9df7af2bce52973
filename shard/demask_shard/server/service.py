"""The Shard service."""

import asyncio
import itertools
import logging
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, contextmanager
from copy import copy
from typing import Any

import grpc

from demask.errors import DemaskError, Reason, unsupported
from demask.v1 import inference_pb2, shard_pb2_grpc
from demask.v1 import shard_pb2 as pb
from demask_common.checks import check_generation, refuse_unknown_fields, settings_of
from demask_common.interceptor import headers_of
from demask_common.listener import Context, reporting_errors
from demask_common.metrics import STEP_SECONDS, Metrics, RequestRecord
from demask_common.release import RELEASE
from demask_common.tracing import Span, Tracer
from demask_common.work import kv_use, outstanding_work
from demask_shard.decoding.answer import Finish, Scoring
from demask_shard.scheduling.messages import Failure, Request, Update
from demask_shard.server.engine_process import EngineProcess
from demask_shard.server.gate import Gate
from demask_shard.server.link import Ready

log = logging.getLogger(__name__)

FILE_PIECE_BYTES = 1 << 20
LOAD_REPORT_SECONDS = 0.1
FINISH_REASONS = {
    None: inference_pb2.FINISH_REASON_UNSPECIFIED,
    Finish.STOP: inference_pb2.FINISH_REASON_STOP,
    Finish.LENGTH: inference_pb2.FINISH_REASON_LENGTH,
}
FAILURES: dict[Failure, tuple[Any, ...]] = {  # the arguments of DemaskError
    Failure.QUEUE_FULL: (
        grpc.StatusCode.RESOURCE_EXHAUSTED,
        "the shard's queue is full (--max-waiting); retry later",
        Reason.OVERLOADED,
    ),
    Failure.NOT_FINITE: (
        grpc.StatusCode.INTERNAL,
        "the model's logits for this request held NaN or infinity",
        Reason.NOT_FINITE,
    ),
    Failure.GRAMMAR: (
        grpc.StatusCode.INVALID_ARGUMENT,
        "the grammar cannot go on: it is too complex here, or allows no token but a stop id or "
        "the mask",
        Reason.INVALID_VALUE,
        "grammar",
    ),
    Failure.ENGINE: (
        grpc.StatusCode.INTERNAL,
        "the engine failed this request; see the shard's log",
        "",
    ),
    Failure.DRAINED: (
        grpc.StatusCode.UNAVAILABLE,
        "the shard shut down before the answer was complete (--drain-timeout)",
        Reason.DRAINING,
    ),
}


class ShardService(shard_pb2_grpc.ShardServicer):
    def __init__(self, engine: EngineProcess, metrics: Metrics, tracer: Tracer) -> None:
        self.loaded: Ready | None = None
        self.draining = False
        self.work: dict[int, int] = {}  # what is left of each open request
        self.gate = Gate(lambda: engine.has_requests)
        self._loaded_at = 0.0
        self._engine = engine
        self._metrics = metrics
        self._tracer = tracer
        self._keys = itertools.count()
        self._warned_block_lengths: set[int] = set()
        self._running = metrics.gauge("running", "Requests that hold KV pages", "model")
        self._waiting = metrics.gauge("waiting", "Requests in the queue", "model")
        self._kv_use = metrics.gauge("kv_use", "The share of KV pages in use", "model")
        self._step_seconds = metrics.histogram("step_seconds", "Time per forward", STEP_SECONDS)

    @property
    def _model_name(self) -> str:
        return self.loaded.description.model.name if self.loaded else ""

    @property
    def _update_number(self) -> int:
        return self.loaded.description.update_number if self.loaded else 0

    def set_loaded(self, loaded: Ready) -> None:
        self.loaded = loaded
        self._loaded_at = time.monotonic()
        self._warn_of_block_length(loaded.description.model.defaults.block_length, "the default")
        model, engine = self._model_name, self._engine
        self._metrics.add_model(model)
        self._running.labels(model).set_function(lambda: engine.load.running)
        self._waiting.labels(model).set_function(lambda: engine.load.waiting)
        self._kv_use.labels(model).set_function(
            lambda: kv_use(engine.load.free_pages, engine.load.total_pages)
        )

    def record_step(self, seconds: float) -> None:
        self._step_seconds.labels(self._model_name).observe(seconds)

    async def Describe(self, request: pb.DescribeRequest, context: Context) -> pb.DescribeResponse:
        async with reporting_errors(context):
            refuse_unknown_fields(request)
            description = copy(self.serving().description)
            description.ready_seconds = time.monotonic() - self._loaded_at
            description.release = RELEASE
            return description

    async def FetchTokenizer(
        self, request: pb.FetchTokenizerRequest, context: Context
    ) -> AsyncIterator[pb.FetchTokenizerResponse]:
        async with reporting_errors(context):
            for name, data in self.serving().tokenizer_files.items():
                for start in range(0, len(data), FILE_PIECE_BYTES):
                    piece = data[start : start + FILE_PIECE_BYTES]
                    yield pb.FetchTokenizerResponse(name=name, data=piece)

    async def WatchLoad(self, request: pb.WatchLoadRequest, context: Context) -> None:  # type: ignore[override]
        gate = self.gate
        pauses_ended = gate.pauses_ended
        wants_to_hold = request.HasField("update_number")
        if wants_to_hold and request.update_number != self._update_number:
            return
        with gate.holding(wants_to_hold) as holds:
            # A pause that ends under a hold was given up, so it has changed nothing.
            while holds or gate.pauses_ended == pauses_ended:
                is_up = bool(self.loaded) and not self.draining
                report = pb.WatchLoadResponse(
                    ready=is_up and not (gate.is_paused or gate.is_asleep),
                    paused=is_up and gate.is_paused,
                    awaits_release=holds and gate.is_paused,
                    asleep=is_up and gate.is_asleep,
                    work=sum(self.work.values()),
                    **vars(self._engine.load),
                )
                await context.write(report)
                await asyncio.sleep(LOAD_REPORT_SECONDS)

    async def Generate(self, request: pb.ShardGenerateRequest, context: Context) -> None:  # type: ignore[override]
        # Writing to the context, where the others yield, makes sure that a cancellation runs the
        # clean-up at once.
        async with reporting_errors(context):
            with self._recording(request, context) as record:
                description = self.serving().description
                if request.fingerprint not in ("", description.fingerprint):
                    raise DemaskError(
                        grpc.StatusCode.FAILED_PRECONDITION,
                        "the shard serves another model",
                        Reason.OTHER_MODEL,
                    )
                if self.gate.refuses_requests:
                    message = f"the shard is {'asleep' if self.gate.is_asleep else 'paused'}"
                    raise DemaskError(grpc.StatusCode.FAILED_PRECONDITION, message, Reason.PAUSED)
                refuse_unknown_fields(request)
                check_generation(request, description.model)
                _check_role(request, description)
                if request.decoding.HasField("block_length"):
                    self._warn_of_block_length(request.decoding.block_length, "a request's")
                await self._generate(
                    self._engine_request(request, description.fingerprint), context, record
                )

    async def StartProfile(
        self, request: pb.StartProfileRequest, context: Context
    ) -> pb.StartProfileResponse:
        async with reporting_errors(context):
            self.serving()
            await self._engine.set_profiling(True)
            return pb.StartProfileResponse()

    async def StopProfile(
        self, request: pb.StopProfileRequest, context: Context
    ) -> pb.StopProfileResponse:
        async with reporting_errors(context):
            self.serving()
            return pb.StopProfileResponse(path=await self._engine.set_profiling(False))

    @contextmanager
    def _recording(
        self, request: pb.ShardGenerateRequest, context: Context
    ) -> Iterator[RequestRecord]:
        span = self._tracer.begin("demask.v1.Shard/Generate", headers_of(context))
        record = RequestRecord(request.request_id[:64], self._model_name, trace_id=span.trace_id)
        with span, self._metrics.recording(record, context.time_remaining()):
            try:
                yield record
            finally:
                # The phases leave with their parent, so a shard that dies leaves no orphan spans.
                _describe_in(span, record)

    async def _generate(self, request: Request, context: Context, record: RequestRecord) -> None:
        record.prompt_tokens = len(request.prompt)
        self.work[request.key] = self._work_of(request, committed=0)
        try:
            async with aclosing(self._engine.generate(request)) as updates:
                async for update in updates:
                    response = _response(update)
                    self._metrics.add_block(record, len(update.token_ids))
                    record.cached_tokens = update.stats.cached_tokens
                    record.stats = response.stats
                    record.finish_reason = response.finish_reason
                    if update.loan:  # The work is done, and the router ends the call.
                        record.finish_reason = inference_pb2.FINISH_REASON_STOP
                        self.work[request.key] = 0
                    if update.token_ids:
                        self.work[request.key] = self._work_of(request, committed=record.tokens)
                    await context.write(response)
        finally:
            del self.work[request.key]

    def _warn_of_block_length(self, length: int, whose: str) -> None:
        """Warns once of each length that the model was not trained with."""
        assert self.loaded
        trained = self.loaded.trained_block_length
        if trained in (None, length) or length in self._warned_block_lengths:
            return
        self._warned_block_lengths.add(length)
        log.warning(
            "%s block_length is %d, but %s was trained with %d; answers may be much worse",
            whose,
            length,
            self.loaded.description.model.name,
            trained,
        )

    def _work_of(self, request: Request, committed: int) -> int:
        assert self.loaded
        return outstanding_work(
            self.loaded.description.model.loop,
            request.settings,
            prompt_tokens=len(request.prompt),
            max_tokens=request.max_tokens,
            committed=committed,
        )

    def serving(self) -> Ready:
        if self.loaded is None or self.draining:
            reason = Reason.DRAINING if self.draining else Reason.LOADING
            message = f"the shard is {reason.lower()}"
            raise DemaskError(grpc.StatusCode.FAILED_PRECONDITION, message, reason)
        return self.loaded

    def _engine_request(self, request: pb.ShardGenerateRequest, fingerprint: str) -> Request:
        return Request(
            key=next(self._keys),
            prompt=list(request.prompt_ids),
            max_tokens=request.max_tokens,
            settings=settings_of(request.decoding),
            stop_ids=frozenset(request.stop_token_ids),
            drafts=request.drafts,
            logprobs=request.logprobs,
            priority=request.priority,
            cache_salt=request.cache_salt,
            grammar=request.grammar,
            answer_tokens=request.answer_tokens,
            logit_bias=dict(request.logit_bias),
            top_logprobs=request.top_logprobs,
            infill_ids=list(request.infill_ids),
            scoring=_scoring_of(request),
            return_tail=request.return_tail,
            prefill_only=request.prefill_only,
            loan=request.loan if request.HasField("loan") else None,
            fingerprint=fingerprint,
        )


def _check_role(request: pb.ShardGenerateRequest, description: pb.DescribeResponse) -> None:
    if request.prefill_only and not description.is_prefill:
        raise unsupported("prefill_only needs a shard with --role prefill", "prefill_only")
    if request.HasField("loan") and (description.is_prefill or not description.page_layout):
        raise unsupported("this shard cannot pull a loan's pages", "loan")


def _scoring_of(request: pb.ShardGenerateRequest) -> Scoring | None:
    if not request.HasField("scoring"):
        return None
    return Scoring(list(request.scoring.token_ids), request.scoring.method, request.scoring.samples)


def _describe_in(span: Span, record: RequestRecord) -> None:
    stats = record.stats
    span.set(
        request_id=record.request_id,
        model=record.model,
        prompt_tokens=record.prompt_tokens,
        cached_tokens=record.cached_tokens,
        tokens=record.tokens,
        steps=stats.steps,
        preemptions=stats.preemptions,
        pulled_tokens=stats.pulled_tokens,
    )
    if stats.decode_seconds:  # Otherwise the engine has reported nothing of the request yet.
        phases = {
            "queue": stats.queue_seconds,
            "prefill": stats.prefill_seconds,
            "decode": stats.decode_seconds,
        }
        span.add_phases(phases)


def _response(update: Update) -> pb.ShardGenerateResponse:
    if update.failure:
        raise DemaskError(*FAILURES[update.failure])
    return pb.ShardGenerateResponse(
        token_ids=update.token_ids,
        draft_ids=update.draft_ids,
        finish_reason=FINISH_REASONS[update.finish],
        logprobs=update.logprobs,
        fixed_at=update.fixed_at,
        top_logprobs=[
            inference_pb2.TopLogprobs(token_ids=top.keys(), logprobs=top.values())
            for top in update.top_logprobs
        ],
        tail=inference_pb2.Tail(**update.tail._asdict()) if update.tail else None,
        loan=update.loan,
        stats=inference_pb2.Stats(**vars(update.stats)),
    )
