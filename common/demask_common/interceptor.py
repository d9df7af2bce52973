"""What every gRPC call passes on its way to a service: the key, parsing, and the caller's pace."""

import asyncio
import inspect
import logging
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from demask.errors import DemaskError, invalid
from demask_common.errors import caller_too_slow
from demask_common.metrics import Metrics, RequestRecord
from demask_common.security import Credentials, admin_off, wrong_key

log = logging.getLogger(__name__)

Context = grpc.aio.ServicerContext[Any, Any]

# Clients drop trailers of over 8 KiB. A message travels twice, and once at three bytes for each
# that is not ASCII. A field travels twice too.
MAX_STATUS_MESSAGE_BYTES = 1000
MAX_STATUS_FIELD_BYTES = 200
# A cancellation first looks like the end of the requests, and gRPC reports it a moment later.
CANCELLATION_SECONDS = 0.25
ADMIN_SERVICES = ("demask.v1.Admin", "demask.v1.ShardAdmin")


async def abort(context: Context, error: DemaskError, *trailers: tuple[str, str]) -> None:
    """Ends the call with the error's status, whatever text the error quotes."""
    message = _shorten(error.message, MAX_STATUS_MESSAGE_BYTES)
    field = error.field and _shorten(error.field, MAX_STATUS_FIELD_BYTES)
    details = DemaskError(error.code, message, error.reason, field, error.retry_after).trailers()
    await context.abort(error.code, message, (*details, *trailers))


def headers_of(context: Context) -> dict[str, str]:
    """The call's metadata, without the binary entries."""
    metadata: Any = context.invocation_metadata() or ()
    return {name: value for name, value in metadata if isinstance(value, str)}


def _shorten(text: str, most_bytes: int) -> str:
    """Cuts out the middle, since a message's own words are before and after what it quotes."""
    data = text.encode(errors="backslashreplace")
    if len(data) > most_bytes:
        data = data[: most_bytes // 2] + b"..." + data[-most_bytes // 2 :]
    return data.decode(errors="ignore")


class Interceptor(grpc.aio.ServerInterceptor):
    """Serves every method as if its requests were a stream, which is the same on the wire.

    gRPC would otherwise read and parse a lone request itself, with no limit of time and with
    UNKNOWN for bad bytes. `is_relayed` tells whether a request comes from a router, which may stop
    reading for as long as its own caller is catching up.
    """

    def __init__(
        self,
        credentials: Credentials,
        metrics: Metrics,
        caller_timeout: float,
        is_relayed: Callable[[Any], bool],
    ) -> None:
        self._credentials = credentials
        self._metrics = metrics
        self._timeout = caller_timeout
        self._is_relayed = is_relayed

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        details: grpc.HandlerCallDetails,
    ) -> Any:
        if refusal := self._refusal_of(details):

            async def refuse(_: object, context: Context) -> None:
                await self._refuse(context, refusal)

            return grpc.stream_stream_rpc_method_handler(refuse)
        handler = await continuation(details)
        return None if handler is None else self._wrap(handler)

    def _refusal_of(self, details: grpc.HandlerCallDetails) -> DemaskError | None:
        """Checks the call's key."""
        service = details.method.lstrip("/").partition("/")[0]
        authorization = str(dict(details.invocation_metadata or ()).get("authorization", ""))
        if service in ADMIN_SERVICES:
            admin_keys = self._credentials.admin_keys
            if admin_keys is None:
                return admin_off()
            return None if admin_keys.accept(authorization) else wrong_key("admin")
        keys = self._credentials.keys
        if keys is None or service == "grpc.health.v1.Health" or keys.accept(authorization):
            return None
        return wrong_key()

    def _wrap(self, handler: Any) -> Any:
        parse = handler.request_deserializer
        read = self._requests if handler.request_streaming else self._only_request
        method = (
            handler.unary_unary
            or handler.unary_stream
            or handler.stream_unary
            or handler.stream_stream
        )
        yields = inspect.isasyncgenfunction(method)

        async def reply(_: object, context: Context) -> Any:
            return await method(await read(context, parse), context)

        async def stream(_: object, context: Context) -> None:
            request = await read(context, parse)
            paced: Any = context
            if not self._is_relayed(request):
                paced = _PacedContext(context, self._timeout)
            try:
                if yields:
                    async with aclosing(method(request, paced)) as responses:
                        async for response in responses:
                            await paced.write(response)
                else:
                    await method(request, paced)
            except DemaskError as error:
                await abort(paced, error)

        serialize = handler.response_serializer
        if handler.response_streaming:
            return grpc.stream_stream_rpc_method_handler(stream, response_serializer=serialize)
        return grpc.stream_unary_rpc_method_handler(reply, response_serializer=serialize)

    async def _only_request(self, context: Context, parse: Callable[[bytes], Any]) -> Any:
        request = await self._next_request(context, parse)
        if request is None:
            await asyncio.sleep(CANCELLATION_SECONDS)
            await self._refuse(context, invalid("the call has no request message", None))
        return request

    async def _requests(self, context: Context, parse: Callable[[bytes], Any]) -> Any:
        async def requests() -> AsyncIterator[Any]:
            while (request := await self._next_request(context, parse)) is not None:
                yield request

        return requests()

    async def _next_request(self, context: Context, parse: Callable[[bytes], Any]) -> Any:
        """Returns None at the end of the requests."""
        try:
            async with asyncio.timeout(self._timeout):
                data = await context.read()
            return parse(data) if isinstance(data, bytes) else None
        except TimeoutError:
            error = caller_too_slow("the request did not arrive", self._timeout)
        except (DecodeError, UnicodeError):
            message = "the request is not a valid message of its type; strings must be UTF-8"
            error = invalid(message, None)
        await self._refuse(context, error)

    async def _refuse(self, context: Context, error: DemaskError) -> None:
        request_id = uuid.uuid4().hex
        self._metrics.record_refusal(RequestRecord(request_id), error)
        await abort(context, error, ("x-request-id", request_id))


class _PacedContext:
    """A call's context, whose `write` raises DemaskError if the caller has stopped reading."""

    def __init__(self, context: Context, timeout: float) -> None:
        self._context = context
        self._timeout = timeout
        self._first_write: asyncio.Future[None] | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    async def write(self, message: Any) -> None:
        writing: Awaitable[None] = self._context.write(message)
        if self._first_write is None:
            # It carries the headers. Were it cancelled, gRPC would try to send them again with the
            # status, and fail to send either.
            self._first_write = asyncio.ensure_future(writing)
            self._first_write.add_done_callback(lambda task: task.cancelled() or task.exception())
            writing = asyncio.shield(self._first_write)
        try:
            async with asyncio.timeout(self._timeout):
                await writing
        except TimeoutError:
            log.info("ended a gRPC stream that its caller did not read (--caller-timeout)")
            raise caller_too_slow("none of the stream was read", self._timeout) from None

    async def abort(self, *status: Any) -> None:
        if self._first_write:
            await self._first_write
        await self._context.abort(*status)
