"""Holds tenants to their limits. Each router counts for itself."""

import hashlib
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

import grpc

from demask.errors import DemaskError, Reason, invalid
from demask.v1 import inference_pb2, shard_pb2
from demask_common.tenants import Tenant

# Nobody knows when a running request will end, so this is only a fair time to ask again.
RETRY_IN_FLIGHT_SECONDS = 1.0
PRIVATE_SALT_PREFIX = "tenant:"


class Account:
    """What one tenant is using. It outlives a reload, so each method takes the limits in force.

    Tokens come from a bucket that holds a minute's worth and fills steadily. An answer's length is
    unknown when it begins, and none is cut short, so a tenant can overdraw. It then waits for
    longer, which keeps its average at the limit.
    """

    def __init__(self) -> None:
        self.in_flight = 0
        self._drawn = 0.0  # how many tokens the bucket lacks to be full
        self._drawn_at = time.monotonic()

    @contextmanager
    def holding(self, tenant: Tenant, places: int) -> Iterator[None]:
        limit = tenant.max_in_flight
        if limit is not None and places > limit:
            message = f"the call makes {places} requests, but its tenant's max_in_flight is {limit}"
            raise invalid(message, None)
        if limit is not None and self.in_flight + places > limit:
            cause = f"has reached its max_in_flight of {limit}"
            raise _over_limit(tenant, cause, RETRY_IN_FLIGHT_SECONDS)
        self.in_flight += places
        try:
            yield
        finally:
            self.in_flight -= places

    def check_tokens(self, tenant: Tenant) -> None:
        """Raises unless a token is left."""
        limit = tenant.tokens_per_minute
        if limit is None:
            return
        self._refill(limit)
        lacking = self._drawn + 1 - limit
        if lacking > 0:
            cause = f"has used up its tokens_per_minute of {limit}"
            raise _over_limit(tenant, cause, seconds=60 * lacking / limit)

    def draw(self, tenant: Tenant, tokens: int) -> None:
        """A negative number gives tokens back."""
        if tenant.tokens_per_minute is not None:
            self._refill(tenant.tokens_per_minute)
            self._drawn = max(0.0, self._drawn + tokens)

    def _refill(self, tokens_per_minute: int) -> None:
        now = time.monotonic()
        refilled = (now - self._drawn_at) * tokens_per_minute / 60
        self._drawn = max(0.0, self._drawn - refilled)
        self._drawn_at = now


def apply_terms(
    tenant: Tenant, request: shard_pb2.ShardGenerateRequest, model: inference_pb2.ModelInfo
) -> None:
    """Gives a checked request the tenant's priority and salt."""
    request.cache_salt = _salt_for(tenant, request.cache_salt)
    most_urgent = tenant.min_priority
    if most_urgent is None or request.priority >= most_urgent:
        return
    if request.priority != 0:  # The caller has chosen it, since 0 also means unset.
        message = (
            f"priority must be at least {most_urgent} for {tenant.name}, not {request.priority}"
        )
        raise invalid(message, "priority")
    if model.has_priority:  # Otherwise all requests are equal, and shards would refuse this one.
        request.priority = most_urgent


def _salt_for(tenant: Tenant, given: str) -> str:
    """It depends on the name alone, so routers agree on it and a new key keeps the cache.

    A salt that imitates a private one is replaced too, so no caller can reach another's prefixes.
    """
    if not (tenant.private_cache or given.startswith(PRIVATE_SALT_PREFIX)):
        return given
    owner = tenant.name if tenant.private_cache else ""
    return PRIVATE_SALT_PREFIX + hashlib.sha256(f"{owner}\n{given}".encode()).hexdigest()


def _over_limit(tenant: Tenant, cause: str, seconds: float) -> DemaskError:
    seconds = math.ceil(seconds * 10) / 10
    # Batch commands of the first release look for "retry later".
    message = f"the tenant {tenant.name} {cause}; wait {seconds:g} s, and retry later"
    code = grpc.StatusCode.RESOURCE_EXHAUSTED
    return DemaskError(code, message, Reason.RATE_LIMIT_EXCEEDED, retry_after=seconds)
