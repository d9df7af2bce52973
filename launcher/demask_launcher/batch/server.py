"""The server behind a batch's address, which may drain, die, or be replaced by another."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any, NamedTuple, Self

import grpc

from demask import AsyncClient, DemaskError, Reason
from demask_launcher.models import ServedModel, knows_models, not_served

Code = grpc.StatusCode
# A connection that breaks under a call shows as one of these codes, with no reason of ours.
BROKEN = (Code.UNAVAILABLE, Code.CANCELLED, Code.UNKNOWN, Code.INTERNAL)
CHECK_SECONDS = 10
RECONNECT_PAUSE = 0.25  # seconds


class ServerLostError(Exception):
    """No line can be answered now, so the rest are left unsent."""


class Health(NamedTuple):
    problem: DemaskError | None
    gives_reasons: bool = False


def is_interruption(error: DemaskError) -> bool:
    """SHARDS_FAILED is none: such a request may be what kills shards, so it is not sent again."""
    if error.reason in (Reason.DRAINING, Reason.NO_READY_SHARD):
        return True
    return error.code in BROKEN and error.reason == error.code.name


class Server:
    def __init__(
        self, connect: Callable[[], AsyncClient], model: ServedModel, wait_seconds: float
    ) -> None:
        self.model = model.name
        self._router_chooses = model.router_chooses
        self._connect = connect
        self._wait_seconds = wait_seconds
        self._client = connect()
        self._borrowers: Counter[AsyncClient] = Counter()
        self._reconnecting = asyncio.Lock()

    def model_for(self, asked: Any) -> Any:
        """The model to name in the request of a line that asks for this one, or for none."""
        if asked in (None, "", self.model):
            return self.model
        if not self._router_chooses:
            raise not_served(asked, self.model)
        return asked

    @asynccontextmanager
    async def borrow(self) -> AsyncIterator[AsyncClient]:
        """A replaced client stays open for its calls, which a draining router will still finish."""
        async with self._reconnecting:
            client = self._client
        self._borrowers[client] += 1
        try:
            yield client
        finally:
            self._borrowers[client] -= 1
            await self._close_if_unused(client)

    async def check(self, client: AsyncClient) -> Health:
        """Finds out whether the router takes requests for the batch's model."""
        try:
            await self._check_admission(client)
            shards = await client.shards(timeout=CHECK_SECONDS)
            gives_reasons = knows_models(shards)
            if not gives_reasons:
                info = await client.model_info(timeout=CHECK_SECONDS)
                if info.name != self.model:
                    raise not_served(self.model, info.name)
        except DemaskError as error:
            return Health(error)
        if not any(shard.ready and shard.model in ("", self.model) for shard in shards):
            message = f"no shard of {self.model} is ready"
            return Health(DemaskError(Code.UNAVAILABLE, message, Reason.NO_READY_SHARD))
        return Health(None, gives_reasons)

    async def _check_admission(self, client: AsyncClient) -> None:
        """A draining router still describes itself, but it refuses to tokenize."""
        try:
            await client.tokenize("a", timeout=CHECK_SECONDS, model=self.model)
        except DemaskError as error:
            # The router is well if it is only full, or if its model has no tokenizer.
            if error.code not in (Code.RESOURCE_EXHAUSTED, Code.INVALID_ARGUMENT):
                raise

    async def reconnect(self, failed: AsyncClient) -> None:
        """Returns once a router takes requests again, or raises ServerLostError.

        Each try is a new connection. The old one would stay with a draining router, though another
        may be ready behind the same address.
        """
        async with self._reconnecting:
            if failed is not self._client:
                return
            give_up_at = time.monotonic() + self._wait_seconds
            while True:
                previous, self._client = self._client, self._connect()
                await self._close_if_unused(previous)
                health = await self.check(self._client)
                if not health.problem:
                    return
                if time.monotonic() >= give_up_at:
                    raise ServerLostError(health.problem)
                await asyncio.sleep(RECONNECT_PAUSE)

    async def _close_if_unused(self, client: AsyncClient) -> None:
        if client is not self._client and not self._borrowers[client]:
            del self._borrowers[client]
            await client.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._client.close()
