"""What routers and shards both record of each request, in Prometheus metrics and in the log."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from demask.errors import DemaskError
from demask.v1 import inference_pb2 as pb
from demask_common.logs import request_log

SECONDS = (0.002, 0.005, 0.01, 0.015, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
TOKENS_PER_STEP = (1, 1.5, 2, 3, 4, 6, 8, 12, 16, 32)
MAX_LOGGED_NAME = 80  # characters of a field's name or a path, which a caller may have made up


@dataclass
class RequestRecord:
    """Filled in as a request proceeds."""

    request_id: str
    prompt_tokens: int = 0
    cached_tokens: int = 0
    tokens: int = 0
    steps: int = 0
    finish_reason: int = pb.FINISH_REASON_UNSPECIFIED
    first_block_seconds: float | None = None
    began: float = field(default_factory=time.monotonic)

    def add_tokens(self, count: int) -> None:
        self.tokens += count
        if count and self.first_block_seconds is None:
            self.first_block_seconds = time.monotonic() - self.began


class Metrics:
    """Each server has a registry of its own.

    Its metrics' names start with `demask_router_` or `demask_shard_`.
    """

    def __init__(self, role: str) -> None:
        self.registry = CollectorRegistry()
        self._prefix = f"demask_{role}_"
        ProcessCollector(registry=self.registry)
        self._requests = self.counter("requests", "Requests that ended", "outcome")
        self._tokens = self.counter("tokens", "Tokens read and written", "kind")
        self._first_block = self.histogram(
            "first_block_seconds", "From arrival to the first tokens"
        )
        self._latency = self.histogram(
            "request_seconds", "From arrival to the end of a finished request"
        )
        self._tokens_per_step = self.histogram(
            "tokens_per_step", "Of each finished request", TOKENS_PER_STEP
        )

    def counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(self._prefix + name, meaning, labels, registry=self.registry)

    def gauge(self, name: str, meaning: str) -> Gauge:
        return Gauge(self._prefix + name, meaning, registry=self.registry)

    def histogram(self, name: str, meaning: str, buckets: tuple[float, ...] = SECONDS) -> Histogram:
        return Histogram(self._prefix + name, meaning, buckets=buckets, registry=self.registry)

    @contextmanager
    def recording(self, request_id: str, timeout: float | None) -> Iterator[RequestRecord]:
        """Records the request once, however it ends."""
        record = RequestRecord(request_id)
        outcome = "internal"
        cause: dict[str, str | None] = {}
        try:
            yield record
        except DemaskError as error:
            outcome = error.code.name.lower()
            cause = _cause_of(error)
            raise
        except (asyncio.CancelledError, GeneratorExit):
            # gRPC reports a passed deadline as a cancellation, so only the time tells them apart.
            # Its clock may be a few milliseconds to either side of ours.
            late = timeout is not None and time.monotonic() - record.began > timeout - 0.02
            outcome = "deadline_exceeded" if late else "cancelled"
            raise
        finally:
            if record.finish_reason:
                outcome, cause = "ok", {}
            self._observe(record, outcome, cause)

    def record_refusal(self, request_id: str, error: DemaskError, path: str | None = None) -> None:
        """Counts and logs a call that was refused before it became a request."""
        outcome = error.code.name.lower()
        self._requests.labels(outcome).inc()
        details = {"request_id": request_id, "outcome": outcome, **_cause_of(error)}
        if path is not None:
            details["path"] = path[:MAX_LOGGED_NAME]
        request_log.info("request refused", extra={"fields": details})

    def _observe(self, record: RequestRecord, outcome: str, cause: dict[str, str | None]) -> None:
        seconds = time.monotonic() - record.began
        self._requests.labels(outcome).inc()
        if record.first_block_seconds is not None:
            self._first_block.observe(record.first_block_seconds)
            self._tokens.labels("prompt").inc(record.prompt_tokens)
            self._tokens.labels("cached").inc(record.cached_tokens)
            self._tokens.labels("completion").inc(record.tokens)
        if outcome == "ok":
            self._latency.observe(seconds)
            if record.steps:
                self._tokens_per_step.observe(record.tokens / record.steps)
        details = {
            "request_id": record.request_id,
            "outcome": outcome,
            **cause,
            "prompt_tokens": record.prompt_tokens,
            "tokens": record.tokens,
            "steps": record.steps,
            "ms": round(1000 * seconds, 1),
        }
        request_log.info("request ended", extra={"fields": details})


def _cause_of(error: DemaskError) -> dict[str, str | None]:
    """Leaves out the message, which may quote the request."""
    return {"reason": error.reason, "field": error.field and error.field[:MAX_LOGGED_NAME]}
