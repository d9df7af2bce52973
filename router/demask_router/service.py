"""The Inference service."""

from contextlib import aclosing
from copy import copy

from demask.errors import invalid, unsupported
from demask.v1 import inference_pb2 as pb
from demask.v1 import inference_pb2_grpc
from demask_common.checks import refuse_unknown_fields
from demask_common.listener import Context, reporting_errors
from demask_router.call import Call, Deadline
from demask_router.infilling.layout import check_parts
from demask_router.prompts import read_prompt
from demask_router.router import Router
from demask_router.validation import check_chat_length, detokenize


class InferenceService(inference_pb2_grpc.InferenceServicer):
    def __init__(self, router: Router) -> None:
        self._router = router

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> pb.GenerateResponse:
        async with reporting_errors(context):
            if request.drafts:
                raise unsupported("drafts needs a stream: call GenerateStream", "drafts")
            call = Call([request], deadline=_deadline(context))
            [reply] = await self._router.whole_replies(call)
            return reply

    async def GenerateStream(self, request: pb.GenerateRequest, context: Context) -> None:  # type: ignore[override]
        # Writing to the context, rather than yielding, makes sure that a cancellation runs the
        # clean-up at once.
        events = self._router.generate(Call([request], deadline=_deadline(context)))
        async with reporting_errors(context), aclosing(events):
            async for _, event in events:
                await context.write(event)

    async def GenerateGroup(
        self, request: pb.GenerateGroupRequest, context: Context
    ) -> pb.GenerateGroupResponse:
        async with reporting_errors(context):
            most = self._router.most_choices
            if not 1 <= request.n <= most:
                raise invalid(f"n must be from 1 to {most}, not {request.n}", "n")
            if request.request.drafts:
                raise unsupported("drafts needs a stream: call GenerateStream", "drafts")
            refuse_unknown_fields(request)
            call = Call([request.request], request.n, _deadline(context))
            return pb.GenerateGroupResponse(replies=await self._router.whole_replies(call))

    async def Infill(self, request: pb.InfillRequest, context: Context) -> pb.InfillResponse:
        async with reporting_errors(context):
            check_parts(request)
            refuse_unknown_fields(request)
            call = Call([request.options], deadline=_deadline(context), parts=request.parts)
            return pb.InfillResponse(fills=await self._router.whole_replies(call))

    async def Score(self, request: pb.ScoreRequest, context: Context) -> pb.ScoreResponse:
        async with reporting_errors(context):
            [score] = await self._router.score(Call.for_scoring([request], _deadline(context)))
            return score

    async def Tokenize(self, request: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        async with reporting_errors(context):
            with self._router.admitting():
                model = await self._router.model(request.model, _deadline(context))
                check_chat_length(request.chat, model)
                refuse_unknown_fields(request)
                prompt = await read_prompt(request, model)
                return pb.TokenizeResponse(token_ids=prompt.token_ids)

    async def Detokenize(
        self, request: pb.DetokenizeRequest, context: Context
    ) -> pb.DetokenizeResponse:
        async with reporting_errors(context):
            with self._router.admitting():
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
            shards = [
                pb.ShardInfo(
                    address=shard.address,
                    ready=pool.catalog.takes_new_calls(shard),
                    requests=shard.requests,
                    work=shard.work,
                    model=shard.name,
                    weights_version=shard.info.weights_version,
                    asleep=shard.is_asleep,
                )
                for shard in pool.shards.values()
            ]
            return pb.GetModelInfoResponse(model=info, shards=shards, models=pool.catalog.listing())


def _deadline(context: Context) -> Deadline:
    return Deadline(context.time_remaining())
