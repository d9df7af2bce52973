"""The handlers."""

import json
import time
from contextlib import aclosing, suppress
from typing import Any

from aiohttp import web

from demask.errors import DemaskError, invalid
from demask.v1 import inference_pb2 as pb
from demask_router.call import Call, Deadline
from demask_router.http.calls import Body, in_http_terms, model_name, read_body
from demask_router.http.errors import body_of
from demask_router.http.keys import RECORDED, REQUEST_ID
from demask_router.http.replies import Completion, Json
from demask_router.router import Events, Router

STREAM_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}


class Routes:
    def __init__(self, router: Router) -> None:
        self._router = router
        self._started = int(time.time())

    def table(self) -> list[web.RouteDef]:
        return [
            web.post("/v1/chat/completions", self._complete),
            web.post("/v1/completions", self._complete),
            web.get("/v1/models", self._models),
            web.get("/v1/models/{name:.+}", self._model),
            web.get("/health", self._health),
        ]

    async def _health(self, request: web.Request) -> web.Response:
        ready = bool(self._router.pool.ready_shards()) and not self._router.draining
        return web.json_response({"ready": ready}, status=200 if ready else 503)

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
        }

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        fields = await _read_json(request)
        try:
            with self._router.admitting():  # Its choices then take places of their own.
                model = await self._router.model(model_name(fields), Deadline(), _pin(fields))
            model.tokenizer_for("the HTTP API", "model")
            chat = "chat" in request.path
            body = read_body(fields, chat, model, self._router.options.max_requests)
            prefix = "chatcmpl" if chat else "cmpl"
            call = Call(body.requests, body.n, id=f"{prefix}-{request[REQUEST_ID]}")
            request[RECORDED] = True
            async with aclosing(self._router.generate(call)) as events:
                return await _answer(request, body, call, events)
        except DemaskError as error:
            raise in_http_terms(error, fields) from None


async def _answer(
    request: web.Request, body: Body, call: Call, events: Events
) -> web.StreamResponse:
    # Until the headers go out, a refusal can still have its own status.
    first = await anext(events)
    assert call.model
    completion = Completion(body, call, call.model.tokenizer_for("the HTTP API", "model"))
    if not body.stream:
        completion.add(*first)
        async for index, event in events:
            completion.add(index, event)
        return web.json_response(completion.whole())

    response = web.StreamResponse(headers=STREAM_HEADERS)

    async def send(data: Json) -> None:
        await response.write(f"data: {json.dumps(data)}\n\n".encode())

    with suppress(ConnectionError):
        await response.prepare(request)
        for chunk in completion.opening_chunks():
            await send(chunk)
        await send(completion.chunk(*first))
        try:
            async for index, event in events:
                await send(completion.chunk(index, event))
            if body.stream_usage:
                await send(completion.usage_chunk())
        except DemaskError as error:
            await send(body_of(error))
        await response.write_eof(b"data: [DONE]\n\n")
    return response


def _pin(fields: dict[str, Any]) -> str:
    shard = fields.get("shard")
    return shard if isinstance(shard, str) else ""


async def _read_json(request: web.Request) -> dict[str, Any]:
    try:
        body = json.loads(await request.read())
    except (ValueError, RecursionError) as error:
        raise invalid(f"the body is not valid JSON: {error!s:.200}", None) from None
    if not isinstance(body, dict):
        raise invalid("the body must be a JSON object", None)
    return body
