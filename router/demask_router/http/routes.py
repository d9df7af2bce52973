"""The handlers."""

import asyncio
import json
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any

from aiohttp import web

from demask import DemaskError
from demask.v1 import inference_pb2 as pb
from demask_router.http.calls import Call, check_model, read_call
from demask_router.http.errors import ApiError
from demask_router.http.replies import Completion, Json
from demask_router.router import Router
from demask_router.turns import Turns

IndexedEvent = tuple[int, pb.GenerateStreamResponse]
STREAM_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}


class Routes:
    def __init__(self, router: Router) -> None:
        self._router, self._started = router, int(time.time())

    def table(self) -> list[web.RouteDef]:
        return [
            web.post("/v1/chat/completions", self._complete),
            web.post("/v1/completions", self._complete),
            web.get("/v1/models", self._models),
            web.get("/v1/models/{name:.+}", self._models),
            web.get("/health", self._health),
        ]

    async def _health(self, request: web.Request) -> web.Response:
        ready = bool(self._router.pool.ready_shards()) and not self._router.draining
        return web.json_response({"ready": ready}, status=200 if ready else 503)

    async def _models(self, request: web.Request) -> web.Response:
        model = await self._router.model(None)
        entry = {
            "id": model.info.name,
            "object": "model",
            "created": self._started,
            "owned_by": "demask",
        }
        check_model(request.match_info.get("name", ""), model)
        return web.json_response(
            entry if request.match_info else {"object": "list", "data": [entry]}
        )

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        body: dict[str, Any] = {}
        try:
            with self._router.admitting():  # its choices then take places of their own
                body = await _read_json(request)
                model = await self._router.model(None)
            chat = "chat" in request.path
            call = read_call(body, chat, model, self._router.options.max_requests)
        except (ApiError, DemaskError) as error:
            refusal = error if isinstance(error, ApiError) else ApiError.translate(error, set(body))
            self._router.metrics.count_refusal(refusal.outcome)
            raise refusal from None
        try:
            completion = Completion(call, model.info.name, model.tokenizer_for("the HTTP API"))
            async with aclosing(self._events(call, completion.id)) as events:
                if call.stream:
                    return await _stream(request, call, completion, events)
                async for index, event in events:
                    completion.add(index, event)
            return web.json_response(completion.whole())
        except DemaskError as error:
            raise ApiError.translate(error, set(body)) from None

    async def _events(self, call: Call, call_id: str) -> AsyncGenerator[IndexedEvent, None]:
        """Yields the events of all choices as they come.

        If one choice fails, or the generator is closed, all of them are cancelled.
        """
        queue: asyncio.Queue[IndexedEvent | Exception] = asyncio.Queue(maxsize=1)
        turns = Turns(self._router.options.shard_wait) if len(call.requests) > 1 else None

        async def generate(index: int, request: pb.GenerateRequest) -> None:
            try:
                request_id = call_id if len(call.requests) == 1 else f"{call_id}-{index}"
                events = self._router.generate(request, None, request_id, turns)
                async with aclosing(events):
                    async for event in events:
                        await queue.put((index, event))
            except Exception as error:
                await queue.put(error)

        tasks = [
            asyncio.create_task(generate(index, request))
            for index, request in enumerate(call.requests)
        ]
        try:
            unfinished = len(tasks)
            while unfinished:
                item = await queue.get()
                if isinstance(item, Exception):
                    raise item
                index, event = item
                if event.HasField("ending"):
                    unfinished -= 1
                yield index, event
        finally:
            for task in tasks:
                task.cancel()


async def _stream(
    request: web.Request,
    call: Call,
    completion: Completion,
    events: AsyncGenerator[IndexedEvent, None],
) -> web.StreamResponse:
    first = await anext(events)  # until the headers go out, a refusal can still have its own status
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
            if call.stream_usage:
                await send(completion.usage_chunk())
        except DemaskError as error:
            await send(ApiError.translate(error, set()).body())
        await response.write_eof(b"data: [DONE]\n\n")
    return response


async def _read_json(request: web.Request) -> dict[str, Any]:
    try:
        body = json.loads(await request.read())
    except (ValueError, RecursionError, web.RequestPayloadError) as error:
        raise ApiError(f"the body is not valid JSON: {error!s:.200}") from None
    if not isinstance(body, dict):
        raise ApiError("the body must be a JSON object")
    return body
