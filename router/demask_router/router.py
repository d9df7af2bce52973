"""The path of a request, whatever protocol it came by."""

import logging
import time
import uuid
from collections.abc import AsyncGenerator

from demask.errors import translating_errors
from demask.v1 import inference_pb2 as pb
from demask_router.answer import Answer
from demask_router.model import Model
from demask_router.options import RouterOptions
from demask_router.shards import ShardPool
from demask_router.validation import prepare

log = logging.getLogger(__name__)


class Router:
    def __init__(self, pool: ShardPool, options: RouterOptions) -> None:
        self.in_flight = 0
        self._pool, self._options = pool, options

    async def model(self, timeout: float | None) -> Model:
        return self._pool.model or await self._pool.wait_ready(self._patience(timeout))

    async def generate(
        self, request: pb.GenerateRequest, timeout: float | None
    ) -> AsyncGenerator[pb.GenerateStreamResponse, None]:
        """Yields a request's events, or raises DemaskError. Closing the generator cancels the work."""
        began = time.monotonic()
        model = await self.model(timeout)
        prepared = await prepare(request, model, uuid.uuid4().hex)
        answer = Answer(request, prepared, model)
        await self._pool.wait_ready(self._patience(timeout))
        shard = self._pool.least_loaded()
        log.debug("request %s goes to %s", prepared.request_id, shard.address)
        call = shard.stub.Generate(prepared, timeout=timeout and timeout - (time.monotonic() - began))
        shard.own_requests += 1
        self.in_flight += 1
        try:
            with translating_errors():
                async for progress in call:
                    for event in answer.events(progress):
                        yield event
                    if answer.ending:
                        return
        finally:
            call.cancel()
            shard.own_requests -= 1
            self.in_flight -= 1

    def _patience(self, timeout: float | None) -> float:
        """How long to wait for a shard. It ends just short of the deadline, so that the caller learns the cause."""
        return self._options.shard_wait if timeout is None else max(0, min(self._options.shard_wait, timeout - 0.05))
