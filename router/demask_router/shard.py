"""A router's connection to one shard."""

import asyncio
import time
from collections.abc import AsyncGenerator
from dataclasses import replace
from typing import Any

import grpc

from demask.channels import Tls, key_metadata, open_async_channel
from demask.errors import DemaskError, translating_errors
from demask.v1 import inference_pb2
from demask.v1 import shard_pb2 as pb
from demask.v1.admin_pb2_grpc import AdminStub, ShardAdminStub
from demask.v1.shard_pb2_grpc import ShardStub
from demask_common.tracing import Span
from demask_common.work import outstanding_work
from demask_router.call import Call
from demask_router.model import Model

FETCH_SECONDS = 60


class Shard:
    def __init__(
        self,
        address: str,
        server_name: str | None,
        tls: Tls | None,
        api_key: str | None,
        timeout: float,
    ) -> None:
        self.address = address
        self.info = inference_pb2.ModelInfo()  # the last that it gave
        self.info_key = b""  # equal for shards whose `info` is
        self.model: Model | None = None
        self.is_founder = False  # It joined before the router was first ready.
        self.ready = False
        # These four follow the shard's last description and report.
        self.update_number = 0
        self.is_paused = False
        self.is_asleep = False
        self.awaits_release = False
        self.awaited_calls: set[Call] | None = None  # those that its pause waits for
        self.release = ""
        self.is_prefill = False
        self.packs_weights = False
        self.page_layout: dict[str, str] = {}
        self.load = pb.WatchLoadResponse()  # its last report, or nothing while it gives none
        self.problem = "it has not answered yet"  # why it gives no reports; else empty
        self.joined = self.last_heard = time.monotonic()
        self.retired = False  # it has left the pool, but may still be finishing requests
        self._server_name = server_name
        self._metadata = key_metadata(api_key)
        self._timeout = timeout
        self._calls: set[Any] = set()
        self._own_work = 0  # The router counts its own work, because reports lag behind a burst.
        self._other_work = 0  # The work of other routers is known from the last report.
        self._channels: list[grpc.aio.Channel] = []  # New calls use the last.
        self.connect(tls)

    @property
    def name(self) -> str:
        return self.info.name

    @property
    def is_up(self) -> bool:
        """Whether it is ready, or only the admin service keeps it from being so."""
        return self.ready or self.is_paused or self.is_asleep

    def awaits(self, call: Call) -> bool:
        """Such a call can still use the shard."""
        return call in (self.awaited_calls or ())

    def stop_awaiting(self, call: Call) -> None:
        if self.awaited_calls:
            self.awaited_calls.discard(call)

    @property
    def requests(self) -> int:
        return len(self._calls)

    @property
    def work(self) -> int:
        return self._own_work + self._other_work

    def work_of(self, request: pb.ShardGenerateRequest, committed: int = 0) -> int:
        """How much the request adds to `work`, once it has committed so many tokens."""
        return outstanding_work(
            self.info.loop,
            request.decoding,
            prompt_tokens=len(request.prompt_ids),
            max_tokens=request.max_tokens,
            committed=committed,
        )

    def set_info(self, info: inference_pb2.ModelInfo) -> None:
        self.info = info
        self.info_key = info.SerializeToString()
        self.last_heard = time.monotonic()

    async def describe(self) -> pb.DescribeResponse:
        with translating_errors():
            return await self._stub.Describe(
                pb.DescribeRequest(), timeout=self._timeout, metadata=self._metadata
            )

    async def tokenizer_files(self) -> dict[str, bytes]:
        files: dict[str, bytes] = {}
        with translating_errors():
            call = self._stub.FetchTokenizer(
                pb.FetchTokenizerRequest(), timeout=FETCH_SECONDS, metadata=self._metadata
            )
            async for piece in call:
                files[piece.name] = files.get(piece.name, b"") + piece.data
        return files

    async def reports(self) -> AsyncGenerator[bool, None]:
        """Yields the shard's readiness several times a second, until its description may be stale.

        The shard keeps its weights until the generator is closed.

        Silence means that the shard hangs, and ends every call to it.
        """
        request = pb.WatchLoadRequest(update_number=self.update_number)
        call: Any = self._stub.WatchLoad(request, metadata=self._metadata)
        try:
            with translating_errors():
                while True:
                    async with asyncio.timeout(self._timeout):
                        load = await call.read()
                    if load is grpc.aio.EOF:
                        return
                    self.last_heard = time.monotonic()
                    self._other_work = max(0, load.work - self._own_work)
                    self.load = load
                    self.problem = ""
                    self.is_paused = load.paused
                    self.is_asleep = load.asleep
                    self.awaits_release = load.awaits_release
                    yield load.ready
        except TimeoutError:
            await self.close()
            self.connect(self._tls)
            raise DemaskError(
                grpc.StatusCode.UNAVAILABLE, f"it has been silent for {self._timeout:g} s"
            ) from None
        finally:
            self._other_work = 0
            self.awaited_calls = None
            call.cancel()

    async def generate(
        self, request: pb.ShardGenerateRequest, timeout: float | None, span: Span
    ) -> AsyncGenerator[pb.ShardGenerateResponse, None]:
        """Closing the generator cancels the call."""
        committed = 0
        work = self.work_of(request)
        metadata = self._metadata + span.headers()
        call = self._stub.Generate(request, timeout=timeout, metadata=metadata)
        self._calls.add(call)
        self._own_work += work
        try:
            with translating_errors():
                async for progress in call:
                    if progress.token_ids:
                        committed += len(progress.token_ids)
                        work_left = self.work_of(request, committed)
                        self._own_work += work_left - work
                        work = work_left
                    yield progress
                    if progress.finish_reason:
                        return
            raise DemaskError(grpc.StatusCode.UNAVAILABLE, "it ended the call without finishing")
        except asyncio.CancelledError:
            task = asyncio.current_task()
            if task and task.cancelling():
                raise
            # Nobody cancelled this task, so it was `close` that cancelled the call.
            raise DemaskError(grpc.StatusCode.UNAVAILABLE, "it stopped answering") from None
        finally:
            call.cancel()
            self._calls.remove(call)
            self._own_work -= work

    async def close(self) -> None:
        self.ready = False
        for call in self._calls:
            call.cancel()
        while self._channels:
            await self._channels.pop().close(None)

    def connect(self, tls: Tls | None) -> None:
        """Opens a channel for new calls. Running ones keep theirs."""
        self._tls = tls and replace(tls, server_name=self._server_name)
        channel = open_async_channel(self.address, self._tls, direct=True)
        self._channels.append(channel)
        self._stub = ShardStub(channel)
        self.admin = AdminStub(channel)
        self.staging = ShardAdminStub(channel)
