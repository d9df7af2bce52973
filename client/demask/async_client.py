from collections.abc import AsyncGenerator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self, Unpack

import grpc

from demask.channels import (
    DEFAULT_ADDRESS,
    Tls,
    check_address,
    key_metadata,
    open_async_channel,
    trace_metadata,
)
from demask.errors import calling
from demask.fields import build
from demask.infilling import Infilled, Part, infill_request
from demask.replies import Event, Reply
from demask.requests import (
    Options,
    Prompt,
    TemplateOptions,
    deadline_in,
    generate_request,
    group_request,
    tokenize_request,
)
from demask.scoring import Continuation, Score, ScoreOptions, score_request
from demask.v1 import inference_pb2 as pb
from demask.v1.inference_pb2_grpc import InferenceStub

if TYPE_CHECKING:
    from demask.v1.inference_pb2_grpc import InferenceAsyncStub


class AsyncClient:
    """`Client` for asyncio.

    It belongs to the event loop of its first call. Cancelling a task cancels its work.
    """

    def __init__(
        self, address: str = DEFAULT_ADDRESS, *, api_key: str | None = None, tls: Tls | None = None
    ) -> None:
        self._metadata = key_metadata(api_key)
        self._address = check_address(address)
        self._tls = tls

    @cached_property
    def _channel(self) -> grpc.aio.Channel:
        return open_async_channel(self._address, self._tls)

    @cached_property
    def _stub(self) -> "InferenceAsyncStub":
        return InferenceStub(self._channel)

    async def generate(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> Reply:
        request = generate_request(prompt, options)
        with calling(self._address):
            response = await self._stub.Generate(request, **self._call_options(timeout))
        return Reply.from_message(response)

    async def stream(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> AsyncGenerator[Event, None]:
        request = generate_request(prompt, options)
        call = self._stub.GenerateStream(request, **self._call_options(timeout))
        try:
            with calling(self._address):
                async for message in call:
                    yield Event.from_message(message)
        finally:
            call.cancel()

    async def generate_group(
        self, prompt: Prompt, n: int, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> list[Reply]:
        request = group_request(prompt, n, options)
        with calling(self._address):
            response = await self._stub.GenerateGroup(request, **self._call_options(timeout))
        return [Reply.from_message(reply) for reply in response.replies]

    async def infill(
        self, parts: Sequence[Part], *, timeout: float | None = None, **options: Unpack[Options]
    ) -> Infilled:
        request = infill_request(parts, options)
        with calling(self._address):
            response = await self._stub.Infill(request, **self._call_options(timeout))
        return Infilled.from_message(response)

    async def score(
        self,
        prompt: Prompt,
        continuation: Continuation,
        *,
        timeout: float | None = None,
        **options: Unpack[ScoreOptions],
    ) -> Score:
        request = score_request(prompt, continuation, options)
        with calling(self._address):
            response = await self._stub.Score(request, **self._call_options(timeout))
        return Score.from_message(response)

    async def tokenize(
        self,
        prompt: Prompt,
        *,
        timeout: float | None = None,
        model: str | None = None,
        **options: Unpack[TemplateOptions],
    ) -> list[int]:
        request = tokenize_request(prompt, model, options)
        with calling(self._address):
            response = await self._stub.Tokenize(request, **self._call_options(timeout))
        return list(response.token_ids)

    async def detokenize(
        self,
        token_ids: Sequence[int],
        *,
        keep_control_tokens: bool = False,
        timeout: float | None = None,
        model: str | None = None,
    ) -> str:
        request = build(
            pb.DetokenizeRequest,
            token_ids=token_ids,
            keep_control_tokens=keep_control_tokens,
            model=model,
        )
        with calling(self._address):
            response = await self._stub.Detokenize(request, **self._call_options(timeout))
        return response.text

    async def model_info(
        self, *, timeout: float | None = None, model: str | None = None
    ) -> pb.ModelInfo:
        response = await self._get_model_info(timeout, model)
        return response.model

    async def models(self, *, timeout: float | None = None) -> list[pb.ModelInfo]:
        """The first answers calls that name no model."""
        response = await self._get_model_info(timeout)
        return list(response.models) or [response.model]  # An older router has only one.

    async def shards(self, *, timeout: float | None = None) -> list[pb.ShardInfo]:
        response = await self._get_model_info(timeout)
        return list(response.shards)

    async def status(self, *, timeout: float | None = None) -> pb.GetStatusResponse:
        """The router, its models and its shards. It answers at once, even if none is ready."""
        with calling(self._address):
            return await self._stub.GetStatus(pb.GetStatusRequest(), **self._call_options(timeout))

    async def _get_model_info(
        self, timeout: float | None, model: str | None = None
    ) -> pb.GetModelInfoResponse:
        request = build(pb.GetModelInfoRequest, model=model)
        with calling(self._address):
            return await self._stub.GetModelInfo(request, **self._call_options(timeout))

    def _call_options(self, timeout: float | None) -> dict[str, Any]:
        return {"timeout": deadline_in(timeout), "metadata": self._metadata + trace_metadata()}

    async def close(self) -> None:
        await self._channel.close(None)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
