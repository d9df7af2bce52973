"""Spans that reach an OTLP receiver. This module needs the `otel` extra."""

import os
import threading
import time
from collections.abc import Mapping
from urllib.parse import urlsplit

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as GrpcExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as HttpExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from demask_common.release import RELEASE
from demask_common.tracing import Attribute, Span, Tracer

CLOSE_SECONDS = 3  # A receiver that is gone delays a server's exit by no more.
PROPAGATOR = TraceContextTextMapPropagator()


class OtlpTracer(Tracer):
    """A thread sends the spans. It drops them if the receiver lags, so no request waits for it."""

    def __init__(self, role: str, endpoint: str, protocol: str) -> None:
        service = os.environ.get("OTEL_SERVICE_NAME") or f"demask-{role}"
        resource = Resource.create({"service.name": service, "service.version": RELEASE})
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint, protocol)))
        self._tracer = self._provider.get_tracer("demask", RELEASE)

    def begin(self, name: str, headers: Mapping[str, str]) -> Span:
        return OtlpSpan(self._tracer, name, PROPAGATOR.extract(headers), trace.SpanKind.SERVER)

    def close(self) -> None:
        sending = threading.Thread(target=self._provider.shutdown, daemon=True)
        sending.start()
        sending.join(CLOSE_SECONDS)


class OtlpSpan(Span):
    def __init__(
        self, tracer: trace.Tracer, name: str, parent: Context, kind: trace.SpanKind
    ) -> None:
        self._tracer = tracer
        self._began = time.time_ns()
        self._span = tracer.start_span(name, parent, kind, start_time=self._began)
        self._context = trace.set_span_in_context(self._span, parent)
        if self._span.is_recording():  # Logs should name no trace that a receiver will never get.
            self.trace_id = trace.format_trace_id(self._span.get_span_context().trace_id)

    def child(self, name: str, *, is_call: bool = False) -> Span:
        kind = trace.SpanKind.CLIENT if is_call else trace.SpanKind.INTERNAL
        return OtlpSpan(self._tracer, name, self._context, kind)

    def add_phases(self, seconds_by_name: Mapping[str, float]) -> None:
        start = self._began
        for name, seconds in seconds_by_name.items():
            end = start + round(seconds * 1e9)
            self._tracer.start_span(name, self._context, start_time=start).end(end)
            start = end

    def set(self, **attributes: Attribute) -> None:
        self._span.set_attributes({f"demask.{name}": value for name, value in attributes.items()})

    def fail(self, reason: str) -> None:
        self._span.set_attribute("error.type", reason)
        self._span.set_status(trace.StatusCode.ERROR, reason)

    def headers(self) -> tuple[tuple[str, str], ...]:
        headers: dict[str, str] = {}
        PROPAGATOR.inject(headers, self._context)
        return tuple(headers.items())

    def end(self) -> None:
        self._span.end()


def _exporter(endpoint: str, protocol: str) -> SpanExporter:
    if protocol == "grpc":
        return GrpcExporter(endpoint)
    has_path = bool(urlsplit(endpoint).path.strip("/"))
    return HttpExporter(endpoint if has_path else endpoint.rstrip("/") + "/v1/traces")
