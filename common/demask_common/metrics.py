"""What routers and shards both record of each request, in Prometheus metrics and in the log."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from demask.errors import DemaskError, Reason
from demask.v1 import inference_pb2 as pb
from demask_common.logs import request_log

SECONDS = (0.002, 0.005, 0.01, 0.015, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
# A GPU step takes from 3 to 40 ms, and a block some eight steps.
FINER_SECONDS = (0.003, 0.004, 0.006, 0.008, 0.0125, 0.02, 0.03, 0.04, 0.075, 0.15, 0.2, 0.35)
STEP_SECONDS = tuple(sorted(SECONDS + FINER_SECONDS))
TOKENS_PER_STEP = (1, 1.5, 2, 3, 4, 6, 8, 12, 16, 32)
MAX_LOGGED_NAME = 80  # characters of a field's name or a path, which a caller may have made up
# A counter that is born at 1 has no rate. So these begin at 0, and alerts see a first failure.
OUTCOMES = ("ok", "internal", "unavailable", "resource_exhausted", "deadline_exceeded")
TOKEN_KINDS = ("prompt", "cached", "completion")


@dataclass
class RequestRecord:
    """Filled in as a request proceeds."""

    request_id: str
    model: str = ""  # It stays empty if the request fails before a model is chosen.
    tenant: str = ""  # Only a router knows it.
    trace_id: str = ""
    prompt_tokens: int = 0
    cached_tokens: int = 0
    tokens: int = 0
    stats: pb.Stats = field(default_factory=pb.Stats)  # up to the last word from a shard
    finish_reason: int = pb.FINISH_REASON_UNSPECIFIED
    began: float = field(default_factory=time.monotonic)
    first_block_seconds: float | None = None
    last_block_at: float | None = None

    def tokens_by_kind(self) -> dict[str, int]:
        """A request that got no token counts none."""
        counts = (self.prompt_tokens, self.cached_tokens, self.tokens)
        return dict(zip(TOKEN_KINDS, counts, strict=True)) if self.tokens else {}


class Metrics:
    """Each server has a registry of its own.

    Its metrics' names start with `demask_router_` or `demask_shard_`.
    """

    def __init__(self, role: str) -> None:
        self.registry = CollectorRegistry()
        self._prefix = f"demask_{role}_"
        ProcessCollector(registry=self.registry)
        self._per_model: list[Counter | Histogram] = []
        self._requests = self.counter("requests", "Requests that ended", "outcome", "model")
        self._tokens = self.counter("tokens", "Tokens read and written", "kind", "model")
        self._preemptions = self.model_counter("preemptions", "Times that pages were taken back")
        self._pulled = self.model_counter("pulled_tokens", "Positions from prefill shards")
        self._queue = self.histogram("queue_seconds", "Time in a shard's queue")
        self._first_block = self.histogram(
            "first_block_seconds", "From arrival to the first tokens"
        )
        self._block_gap = self.histogram(
            "block_gap_seconds", "From one block of a request to its next", STEP_SECONDS
        )
        self._latency = self.histogram(
            "request_seconds", "From arrival to the end of a finished request"
        )
        self._tokens_per_step = self.histogram(
            "tokens_per_step", "Of each finished request", TOKENS_PER_STEP
        )

    def counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(self._prefix + name, meaning, labels, registry=self.registry)

    def gauge(self, name: str, meaning: str, *labels: str) -> Gauge:
        return Gauge(self._prefix + name, meaning, labels, registry=self.registry)

    def model_counter(self, name: str, meaning: str) -> Counter:
        counter = self.counter(name, meaning, "model")
        self._per_model.append(counter)
        return counter

    def histogram(self, name: str, meaning: str, buckets: tuple[float, ...] = SECONDS) -> Histogram:
        """Its one label is the model."""
        histogram = Histogram(
            self._prefix + name, meaning, ["model"], buckets=buckets, registry=self.registry
        )
        self._per_model.append(histogram)
        return histogram

    def add_model(self, model: str) -> None:
        """Begins the model's series at 0."""
        for metric in self._per_model:
            metric.labels(model)
        for outcome in OUTCOMES:
            self._requests.labels(outcome, model)
        for kind in TOKEN_KINDS:
            self._tokens.labels(kind, model)

    def add_block(self, record: RequestRecord, tokens: int) -> None:
        """Notes that the request has committed more tokens, if it has."""
        if not tokens:
            return
        now = time.monotonic()
        if record.last_block_at is None:
            record.first_block_seconds = now - record.began
        else:
            self._block_gap.labels(record.model).observe(now - record.last_block_at)
        record.last_block_at = now
        record.tokens += tokens

    @contextmanager
    def recording(self, record: RequestRecord, timeout: float | None) -> Iterator[RequestRecord]:
        """Records the request once, however it ends."""
        outcome = "internal"
        cause: dict[str, str | None] = {}
        try:
            yield record
        except DemaskError as error:
            outcome = _outcome_of(error)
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
            self._observe(record, outcome)
            _log_ending(record, outcome, cause)

    def record_refusal(
        self, record: RequestRecord, error: DemaskError, path: str | None = None
    ) -> None:
        """Counts and logs a call that was refused before it became a request."""
        outcome = _outcome_of(error)
        self._observe(record, outcome)
        details = {**_identity_of(record), "outcome": outcome, **_cause_of(error)}
        if path is not None:
            details["path"] = path[:MAX_LOGGED_NAME]
        request_log.info("request refused", extra={"fields": details})

    def _observe(self, record: RequestRecord, outcome: str) -> None:
        model, stats = record.model, record.stats
        self._requests.labels(outcome, model).inc()
        for kind, count in record.tokens_by_kind().items():
            self._tokens.labels(kind, model).inc(count)
        if record.first_block_seconds is not None:
            self._first_block.labels(model).observe(record.first_block_seconds)
        if record.tokens or outcome == "ok":
            self._queue.labels(model).observe(stats.queue_seconds)
            self._preemptions.labels(model).inc(stats.preemptions)
            self._pulled.labels(model).inc(stats.pulled_tokens)
        if outcome == "ok":
            self._latency.labels(model).observe(time.monotonic() - record.began)
            if stats.steps:
                self._tokens_per_step.labels(model).observe(record.tokens / stats.steps)


def _log_ending(record: RequestRecord, outcome: str, cause: dict[str, str | None]) -> None:
    details = {
        **_identity_of(record),
        "outcome": outcome,
        **cause,
        "prompt_tokens": record.prompt_tokens,
        "cached_tokens": record.cached_tokens,
        "tokens": record.tokens,
        "steps": record.stats.steps,
        # A shard tells this with its first tokens, so a request that ends before them has none.
        "queue_ms": round(1000 * record.stats.queue_seconds, 1)
        if record.stats.ListFields()
        else None,
        "ms": round(1000 * (time.monotonic() - record.began), 1),
    }
    request_log.info("request ended", extra={"fields": details})


def _identity_of(record: RequestRecord) -> dict[str, str]:
    known = {"tenant": record.tenant, "model": record.model, "trace_id": record.trace_id}
    return {"request_id": record.request_id} | {name: each for name, each in known.items() if each}


def _outcome_of(error: DemaskError) -> str:
    """A tenant at its limit has an outcome of its own, since it says nothing of the capacity."""
    return "rate_limited" if error.reason == Reason.RATE_LIMIT_EXCEEDED else error.code.name.lower()


def _cause_of(error: DemaskError) -> dict[str, str | None]:
    """Leaves out the message, which may quote the request."""
    return {"reason": error.reason, "field": error.field and error.field[:MAX_LOGGED_NAME]}
