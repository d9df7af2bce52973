"""The handlers."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager, suppress
from functools import cached_property, partial
from typing import TypeVar

from aiohttp import web

from demask.errors import DemaskError, invalid
from demask.fields import build
from demask.v1 import inference_pb2 as pb
from demask_router.call import Call, Deadline
from demask_router.http.bodies import Body, Json
from demask_router.http.dialects.completions import ChatBody, CompletionBody
from demask_router.http.dialects.dialect import Generation, Writer
from demask_router.http.dialects.echo import echoing
from demask_router.http.dialects.messages import MessageBody
from demask_router.http.dialects.responses import ResponseBody
from demask_router.http.event_stream import EventStream
from demask_router.http.infill import InfillBody, Infilled
from demask_router.http.keys import CALLER, RECORDED, REQUEST_ID
from demask_router.http.openapi import Endpoint, openapi_document
from demask_router.http.tokens import (
    DetokenizeBody,
    Detokenized,
    TokenCount,
    TokenizeBody,
    Tokenized,
)
from demask_router.model import Model
from demask_router.prompts import read_prompt
from demask_router.router import Events, Router
from demask_router.validation import check_message_count, detokenize

T = TypeVar("T")

DIALECTS: dict[str, tuple[type[Generation], str]] = {  # by path, with a summary
    "/v1/chat/completions": (ChatBody, "OpenAI's chat completions"),
    "/v1/completions": (CompletionBody, "OpenAI's completions"),
    "/v1/responses": (ResponseBody, "OpenAI's responses, without stored state"),
    "/v1/messages": (MessageBody, "Anthropic's messages"),
}
INLINE_BYTES = 64 * 1024  # A larger body is checked in a thread, so that streams go on meanwhile.


class Routes:
    def __init__(self, router: Router) -> None:
        self._router = router
        self._started = int(time.time())

    def endpoints(self) -> list[Endpoint]:
        get, post = partial(Endpoint, "GET"), partial(Endpoint, "POST")
        generations = [
            post(path, partial(self._generate, body), summary, body.reply_type, body, streams=True)
            for path, (body, summary) in DIALECTS.items()
        ]
        count_path = "/v1/messages/count_tokens"
        return [
            *generations,
            post(count_path, self._count, "The length of a prompt", TokenCount, MessageBody),
            post("/v1/infill", self._infill, "Fills the holes in a text", Infilled, InfillBody),
            post("/tokenize", self._tokenize, "The ids of a prompt", Tokenized, TokenizeBody),
            post("/detokenize", self._detokenize, "The text of ids", Detokenized, DetokenizeBody),
            get("/v1/models", self._models, "The models that have a ready shard"),
            get("/v1/models/{name:.+}", self._model, "One model"),
            get("/health", self._health, "Whether the router is ready; it needs no key"),
            get("/openapi.json", self._openapi, "This document"),
        ]

    async def _health(self, request: web.Request) -> web.Response:
        ready = bool(self._router.pool.ready_shards()) and not self._router.draining
        return web.json_response({"ready": ready}, status=200 if ready else 503)

    async def _openapi(self, request: web.Request) -> web.Response:
        return web.json_response(self._document)

    @cached_property
    def _document(self) -> Json:
        return openapi_document(self.endpoints())

    async def _models(self, request: web.Request) -> web.Response:
        await self._router.model("", Deadline())  # A router that has just started knows none.
        infos = self._router.pool.catalog.listing()
        entries = [self._model_entry(info.name, info) for info in infos]
        return web.json_response({"object": "list", "data": entries})

    async def _model(self, request: web.Request) -> web.Response:
        asked_for = request.match_info["name"]
        model = await self._router.model(asked_for, Deadline())
        name = self._router.pool.catalog.name_of(model, asked_for)
        return web.json_response(self._model_entry(name, model.info))

    def _model_entry(self, name: str, info: pb.ModelInfo) -> Json:
        return {
            "id": name,
            "object": "model",
            "created": self._started,
            "owned_by": "demask",
            "max_model_len": info.context_length,  # vLLM's name, which many clients read
            "context_length": info.context_length,
            "dtype": info.dtype,
            "quantization": info.quantization,
            "revision": info.revision,
            "weights_version": info.weights_version,
        }

    async def _tokenize(self, request: web.Request) -> web.Response:
        async with self._reading(request, TokenizeBody) as (fields, model):
            with self._router.admitting(request[CALLER]):
                body = await _checked(request, lambda: TokenizeBody.parse(fields))
                message = await _checked(request, lambda: body.request(model))
                token_ids = list((await read_prompt(message, model)).token_ids)
            reply = Tokenized(
                tokens=token_ids,
                token_strs=None,
                count=len(token_ids),
                max_model_len=model.info.context_length,
            )
            if body.return_token_strs:
                backend = model.tokenizer_for("/tokenize", "model").backend
                reply["token_strs"] = [backend.id_to_token(each) or "" for each in token_ids]
            return web.json_response(reply)

    async def _detokenize(self, request: web.Request) -> web.Response:
        async with self._reading(request, DetokenizeBody) as (fields, model):
            with self._router.admitting(request[CALLER]):
                message = await _checked(request, lambda: DetokenizeBody.parse(fields).request())
                return web.json_response(Detokenized(prompt=await detokenize(message, model)))

    async def _count(self, request: web.Request) -> web.Response:
        async with self._reading(request, MessageBody) as (fields, model):
            with self._router.admitting(request[CALLER]):
                body = await _checked(request, lambda: MessageBody.parse(fields))
                [message] = await _checked(request, lambda: body.requests(model))
                prompt = await read_prompt(message, model)
            return web.json_response(TokenCount(input_tokens=len(prompt.token_ids)))

    async def _infill(self, request: web.Request) -> web.Response:
        async with self._reading(request, InfillBody) as (fields, _):
            with self._router.admitting(request[CALLER]):
                body = await _checked(request, lambda: InfillBody.parse(fields))
                message = await _checked(request, body.request)
            call_id = request[REQUEST_ID]
            call = Call(request[CALLER], [message.options], id=call_id, parts=message.parts)
            request[RECORDED] = True
            return web.json_response(body.reply(call, await self._router.whole_replies(call)))

    async def _generate(self, kind: type[Generation], request: web.Request) -> web.StreamResponse:
        async with self._reading(request, kind) as (fields, model):
            with self._router.admitting(
                request[CALLER]
            ):  # Its choices then take places of their own.
                body = await _checked(request, lambda: kind.parse(fields))
                requests = await _checked(request, lambda: body.requests(model))
            call_id = kind.id_prefix + request[REQUEST_ID]
            call = Call(request[CALLER], requests, body.choices_per_prompt(), id=call_id)
            most = self._router.most_choices
            if call.choices > most:
                raise invalid(f"n times the number of prompts must be at most {most}", "n")

            writer, events = self._begin(body, call, model)
            request[RECORDED] = True
            async with aclosing(events):
                if body.stream:
                    rename = partial(kind.in_own_terms, fields=fields)
                    return await self._stream(request, writer, events, rename)
                async for index, event in events:
                    writer.record(index, event)
                return web.json_response(writer.whole())

    def _begin(self, body: Generation, call: Call, model: Model) -> tuple[Writer, Events]:
        if isinstance(body, CompletionBody) and body.echo:
            writer = body.writer(call)
            return writer, echoing(self._router, call, model, writer.echoes, body.logprobs)
        return body.writer(call), self._router.generate(call)

    async def _stream(
        self,
        request: web.Request,
        writer: Writer,
        events: Events,
        rename: Callable[[DemaskError], DemaskError],
    ) -> web.StreamResponse:
        def has_a_shard() -> bool:
            """A call that waits for a shard to become ready can still get 503, and be retried."""
            model = writer.call.model
            return model is not None and self._router.pool.catalog.is_ready(model)

        stream = EventStream(request)
        keep_alive = stream.kept_alive(self._router.options.stream_keep_alive, may_open=has_a_shard)
        with suppress(ConnectionError), keep_alive:
            try:
                is_first = True
                async for index, event in events:
                    if is_first:
                        await stream.send(writer.opening())
                        is_first = False
                    writer.record(index, event)
                    await stream.send(writer.relay(index, event))
                await stream.send(writer.closing())
            except DemaskError as error:
                if not stream.is_open:
                    raise
                request[CALLER].span.fail(error.reason)
                await stream.send(writer.failure(rename(error)))
        return stream.response

    @asynccontextmanager
    async def _reading(
        self, request: web.Request, kind: type[Body]
    ) -> AsyncIterator[tuple[Json, Model]]:
        """Gives the body's fields and their model. Errors inside name fields as the body does."""
        fields = await _read_json(request)
        try:
            name = build(pb.GenerateRequest, model=fields.get("model")).model
            shard = fields.get("shard")
            pin = shard if isinstance(shard, str) else ""
            with self._router.admitting(request[CALLER]):
                model = await self._router.model(name, Deadline(), pin)
            model.tokenizer_for("the HTTP API", "model")
            for history in (fields.get("messages"), fields.get("input")):
                if isinstance(history, list):  # An oversized list is never walked.
                    check_message_count(len(history), model)
            yield fields, model
        except DemaskError as error:
            raise kind.in_own_terms(error, fields) from None


async def _checked(request: web.Request, check: Callable[[], T]) -> T:
    is_small = len(await request.read()) <= INLINE_BYTES
    return check() if is_small else await asyncio.to_thread(check)


async def _read_json(request: web.Request) -> Json:
    try:
        body = json.loads(await request.read())
    except (ValueError, RecursionError) as error:
        raise invalid(f"the body is not valid JSON: {error!s:.200}", None) from None
    if not isinstance(body, dict):
        raise invalid("the body must be a JSON object", None)
    return body
