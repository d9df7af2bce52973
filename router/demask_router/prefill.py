"""Has a prefill shard read a long prompt, so that the shard which decodes can pull its pages."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Iterable

from demask.errors import DemaskError
from demask.v1 import shard_pb2 as pb
from demask_common.settings import SAMPLING_SETTINGS
from demask_common.tracing import Span
from demask_router.shard import Shard

log = logging.getLogger(__name__)


def mismatch(lender: Shard, borrower: Shard) -> str | None:
    """Why the borrower cannot pull the lender's pages, if it cannot."""
    if not borrower.page_layout:
        return f"{borrower.address} cannot pull pages: it lacks NIXL or a prefix cache, or is older"
    for flag, value in lender.page_layout.items():
        if (other := borrower.page_layout.get(flag)) != value:
            return f"{borrower.address} cannot pull its pages: {flag} is {other} there, not {value}"
    return None


def mismatches(lender: Shard, shards: Iterable[Shard]) -> list[str]:
    """`shards` are those of the lender's model."""
    found = (mismatch(lender, shard) for shard in shards if not shard.is_prefill)
    return [each for each in found if each]


def usable_lenders(shards: list[Shard]) -> list[Shard]:
    """Among a model's shards, the prefill shards that are ready, and that a ready shard can use."""
    borrowers = [shard for shard in shards if shard.ready and not shard.is_prefill]
    lenders = [shard for shard in shards if shard.ready and shard.is_prefill]
    return [each for each in lenders if any(not mismatch(each, other) for other in borrowers)]


class HeldLoan:
    """One request's pages on a prefill shard, which keeps them for as long as our call is open."""

    def __init__(self) -> None:
        self._call: AsyncGenerator[pb.ShardGenerateResponse, None] | None = None
        self._held: tuple[Shard, pb.Loan] | None = None

    async def take(
        self, lender: Shard, request: pb.ShardGenerateRequest, patience: float, span: Span
    ) -> None:
        """It raises nothing, since without a loan the decoding shard reads the prompt itself."""
        span.set(request_id=request.request_id, shard=lender.address)
        self._call = lender.generate(_prefill_request(request), None, span)
        try:
            # The call itself has no deadline, since it must last until the pages have been pulled.
            async with asyncio.timeout(patience):
                self._held = lender, (await anext(self._call)).loan
        except (DemaskError, TimeoutError) as error:
            reason = error.reason if isinstance(error, DemaskError) else "DEADLINE_EXCEEDED"
            span.fail(reason)
            details = {
                "request_id": request.request_id,
                "shard": lender.address,
                "reason": reason,
            }
            log.warning("a prefill shard did not read a prompt", extra={"fields": details})

    async def hand_to(self, shard: Shard, request: pb.ShardGenerateRequest) -> None:
        """Adds the loan to a request for that shard, or ends it if the shard cannot use it."""
        if self._held is None:
            return
        lender, loan = self._held
        if shard.is_prefill or mismatch(lender, shard):
            await self.aclose()
        else:
            request.loan.CopyFrom(loan)

    async def aclose(self) -> None:
        call, self._call, self._held = self._call, None, None
        if call:
            await call.aclose()


def _prefill_request(request: pb.ShardGenerateRequest) -> pb.ShardGenerateRequest:
    """It has only what the prompt's KV and its place in the queue depend on."""
    prefill = pb.ShardGenerateRequest(
        request_id=request.request_id,
        prompt_ids=request.prompt_ids,
        max_tokens=1,
        decoding=request.decoding,
        fingerprint=request.fingerprint,
        priority=request.priority,
        cache_salt=request.cache_salt,
        prefill_only=True,
    )
    for name in SAMPLING_SETTINGS:
        prefill.decoding.ClearField(name)  # type: ignore[arg-type]
    return prefill
