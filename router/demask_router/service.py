"""The Inference service."""

import asyncio
from contextlib import aclosing
from copy import copy

from demask.errors import invalid, unsupported
from demask.v1 import inference_pb2 as pb
from demask.v1 import inference_pb2_grpc
from demask_common.checks import check_token_ids, refuse_unknown_fields
from demask_common.listener import Context, reporting_errors
from demask_router.call import Call, Deadline
from demask_router.router import Router
from demask_router.validation import check_message_count, encode_prompt


class InferenceService(inference_pb2_grpc.InferenceServicer):
    def __init__(self, router: Router) -> None:
        self._router = router

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> pb.GenerateResponse:
        async with reporting_errors(context):
            if request.drafts:
                raise unsupported("drafts needs a stream: call GenerateStream", "drafts")
            reply = pb.GenerateResponse()
            texts = []
            async for _, event in self._router.generate(
                Call([request], deadline=_deadline(context))
            ):
                if event.HasField("ending"):
                    reply.ending.CopyFrom(event.ending)
                    continue
                texts.append(event.commit.text)
                reply.token_ids.extend(event.commit.token_ids)
                reply.logprobs.extend(event.commit.logprobs)
                reply.fixed_at.extend(event.commit.fixed_at)
            reply.text = "".join(texts)
            return reply

    async def GenerateStream(self, request: pb.GenerateRequest, context: Context) -> None:  # type: ignore[override]
        # Writing to the context, rather than yielding, makes sure that a cancellation runs the
        # clean-up at once.
        events = self._router.generate(Call([request], deadline=_deadline(context)))
        async with reporting_errors(context), aclosing(events):
            async for _, event in events:
                await context.write(event)

    async def Tokenize(self, request: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        async with reporting_errors(context):
            with self._router.admitting():
                model = await self._router.model(request.model, _deadline(context))
                check_message_count(len(request.chat.messages), model)
                refuse_unknown_fields(request)
                return pb.TokenizeResponse(token_ids=await encode_prompt(request, model))

    async def Detokenize(
        self, request: pb.DetokenizeRequest, context: Context
    ) -> pb.DetokenizeResponse:
        async with reporting_errors(context):
            with self._router.admitting():
                refuse_unknown_fields(request)
                model = await self._router.model(request.model, _deadline(context))
                tokenizer = model.tokenizer_for("Detokenize", "token_ids")
                count, limit = len(request.token_ids), model.info.context_length
                if count > limit:
                    raise invalid(f"token_ids has {count} ids; the limit is {limit}", "token_ids")
                check_token_ids("token_ids", request.token_ids, model.info)
                text = await asyncio.to_thread(
                    tokenizer.decode, request.token_ids, request.keep_control_tokens
                )
                return pb.DetokenizeResponse(text=text)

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
                    ready=shard.ready,
                    requests=shard.requests,
                    work=shard.work,
                    model=shard.name,
                )
                for shard in pool.shards.values()
            ]
            return pb.GetModelInfoResponse(model=info, shards=shards, models=pool.catalog.listing())


def _deadline(context: Context) -> Deadline:
    return Deadline(context.time_remaining())
