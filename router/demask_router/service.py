"""The Inference service."""

import asyncio
from contextlib import aclosing

from demask.errors import invalid
from demask.v1 import inference_pb2 as pb
from demask.v1 import inference_pb2_grpc
from demask_common.checks import check_token_ids
from demask_common.listener import Context, reporting_errors
from demask_router.router import Router
from demask_router.validation import encode_prompt


class InferenceService(inference_pb2_grpc.InferenceServicer):
    def __init__(self, router: Router) -> None:
        self._router = router

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> pb.GenerateResponse:
        async with reporting_errors(context):
            if request.drafts:
                raise invalid("drafts needs a stream: call GenerateStream", "drafts")
            reply = pb.GenerateResponse()
            texts = []
            async for event in self._router.generate(request, context.time_remaining()):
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
        events = self._router.generate(request, context.time_remaining())
        async with reporting_errors(context), aclosing(events):
            async for event in events:
                await context.write(event)

    async def Tokenize(self, request: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        async with reporting_errors(context):
            model = await self._router.model(context.time_remaining())
            with self._router.admitting():
                return pb.TokenizeResponse(token_ids=await encode_prompt(request, model))

    async def Detokenize(
        self, request: pb.DetokenizeRequest, context: Context
    ) -> pb.DetokenizeResponse:
        async with reporting_errors(context):
            model = await self._router.model(context.time_remaining())
            tokenizer = model.tokenizer_for("Detokenize")
            if len(request.token_ids) > model.info.context_length:
                raise invalid(
                    f"token_ids has {len(request.token_ids)} ids; "
                    f"the limit is {model.info.context_length}",
                    "token_ids",
                )
            check_token_ids("token_ids", request.token_ids, model.info)
            with self._router.admitting():
                text = await asyncio.to_thread(
                    tokenizer.decode, request.token_ids, request.keep_control_tokens
                )
            return pb.DetokenizeResponse(text=text)

    async def GetModelInfo(
        self, request: pb.GetModelInfoRequest, context: Context
    ) -> pb.GetModelInfoResponse:
        async with reporting_errors(context):
            model = await self._router.model(context.time_remaining())
            shards = [
                pb.ShardInfo(
                    address=shard.address,
                    ready=shard.ready,
                    requests=shard.requests,
                    work=shard.work,
                )
                for shard in self._router.pool.shards.values()
            ]
            return pb.GetModelInfoResponse(model=model.info, shards=shards)
