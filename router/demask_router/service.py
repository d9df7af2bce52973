"""The Inference service."""

from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from copy import copy

from demask.errors import invalid, unsupported
from demask.v1 import inference_pb2 as pb
from demask.v1 import inference_pb2_grpc
from demask_common.checks import refuse_unknown_fields
from demask_common.interceptor import headers_of
from demask_common.listener import Context, reporting_errors
from demask_common.release import RELEASE
from demask_common.security import Credentials
from demask_common.tracing import Tracer
from demask_router.call import Call, Caller, Deadline
from demask_router.infilling.layout import check_parts
from demask_router.prompts import read_prompt
from demask_router.router import Router
from demask_router.status import shard_infos
from demask_router.validation import check_chat_length, detokenize


class InferenceService(inference_pb2_grpc.InferenceServicer):
    def __init__(self, router: Router, credentials: Credentials, tracer: Tracer) -> None:
        self._router = router
        self._credentials = credentials
        self._tracer = tracer

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> pb.GenerateResponse:
        async with self._serving("Generate", context) as caller:
            if request.drafts:
                raise unsupported("drafts needs a stream: call GenerateStream", "drafts")
            call = Call(caller, [request], deadline=_deadline(context))
            [reply] = await self._router.whole_replies(call)
            return reply

    async def GenerateStream(self, request: pb.GenerateRequest, context: Context) -> None:  # type: ignore[override]
        # Writing to the context, rather than yielding, makes sure that a cancellation runs the
        # clean-up at once.
        async with self._serving("GenerateStream", context) as caller:
            call = Call(caller, [request], deadline=_deadline(context))
            async with aclosing(self._router.generate(call)) as events:
                async for _, event in events:
                    await context.write(event)

    async def GenerateGroup(
        self, request: pb.GenerateGroupRequest, context: Context
    ) -> pb.GenerateGroupResponse:
        async with self._serving("GenerateGroup", context) as caller:
            most = self._router.most_choices
            if not 1 <= request.n <= most:
                raise invalid(f"n must be from 1 to {most}, not {request.n}", "n")
            if request.request.drafts:
                raise unsupported("drafts needs a stream: call GenerateStream", "drafts")
            refuse_unknown_fields(request)
            call = Call(caller, [request.request], request.n, _deadline(context))
            return pb.GenerateGroupResponse(replies=await self._router.whole_replies(call))

    async def Infill(self, request: pb.InfillRequest, context: Context) -> pb.InfillResponse:
        async with self._serving("Infill", context) as caller:
            check_parts(request)
            refuse_unknown_fields(request)
            call = Call(caller, [request.options], deadline=_deadline(context), parts=request.parts)
            return pb.InfillResponse(fills=await self._router.whole_replies(call))

    async def Score(self, request: pb.ScoreRequest, context: Context) -> pb.ScoreResponse:
        async with self._serving("Score", context) as caller:
            [score] = await self._router.score(
                Call.for_scoring(caller, [request], _deadline(context))
            )
            return score

    async def Tokenize(self, request: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        async with self._serving("Tokenize", context) as caller:
            with self._router.admitting(caller):
                model = await self._router.model(request.model, _deadline(context))
                check_chat_length(request.chat, model)
                refuse_unknown_fields(request)
                prompt = await read_prompt(request, model)
                return pb.TokenizeResponse(token_ids=prompt.token_ids)

    async def Detokenize(
        self, request: pb.DetokenizeRequest, context: Context
    ) -> pb.DetokenizeResponse:
        async with self._serving("Detokenize", context) as caller:
            with self._router.admitting(caller):
                refuse_unknown_fields(request)
                model = await self._router.model(request.model, _deadline(context))
                return pb.DetokenizeResponse(text=await detokenize(request, model))

    async def GetModelInfo(
        self, request: pb.GetModelInfoRequest, context: Context
    ) -> pb.GetModelInfoResponse:
        async with reporting_errors(context):
            refuse_unknown_fields(request)
            pool = self._router.pool
            model = await self._router.model(request.model, _deadline(context))
            info = copy(model.info)
            info.name = pool.catalog.name_of(model, request.model)
            shards = shard_infos(pool)
            return pb.GetModelInfoResponse(model=info, shards=shards, models=pool.catalog.listing())

    async def GetStatus(
        self, request: pb.GetStatusRequest, context: Context
    ) -> pb.GetStatusResponse:
        async with reporting_errors(context):
            refuse_unknown_fields(request)
            router = self._router
            return pb.GetStatusResponse(
                release=RELEASE,
                in_flight=router.in_flight,
                max_requests=router.options.max_requests,
                draining=router.draining,
                models=router.pool.catalog.listing(),
                shards=shard_infos(router.pool),
                stale_credentials=self._credentials.are_stale,
            )

    @asynccontextmanager
    async def _serving(self, method: str, context: Context) -> AsyncIterator[Caller]:
        """Tells who is calling, and ends the call with the status of any DemaskError."""
        headers = headers_of(context)
        async with reporting_errors(context):
            tenant = self._credentials.tenant_of(headers.get("authorization", ""))
            with self._tracer.begin(f"demask.v1.Inference/{method}", headers) as span:
                yield Caller(tenant, span)


def _deadline(context: Context) -> Deadline:
    return Deadline(context.time_remaining())
