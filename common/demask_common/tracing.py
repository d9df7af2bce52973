"""Spans for OpenTelemetry. These classes do nothing, and otlp.py has those that send traces.

No span holds a prompt, an answer, a salt, a key, or an error's message, which may quote a request.
"""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self
from urllib.parse import urlsplit

from demask.errors import DemaskError
from demask_common.errors import StartupError
from demask_common.options import option

Attribute = str | int | float


@dataclass(frozen=True, kw_only=True)
class TraceOptions:
    otlp_endpoint: str | None = option(
        None, "Send traces to this OpenTelemetry receiver, such as http://localhost:4317."
    )
    otlp_protocol: str = option(
        "grpc", "How traces are sent. Receivers use 4317 and 4318.", choices=("grpc", "http")
    )


class Span:
    """A span has its parent by hand, since a call's choices share tasks and generators.

    As a context manager it ends with its block, and notes any error.
    """

    trace_id = ""

    def child(self, name: str, *, is_call: bool = False) -> "Span":
        """`is_call` marks a call to another server."""
        return self

    def add_phases(self, seconds_by_name: Mapping[str, float]) -> None:
        """Adds children that are over, one after another from this span's start."""

    def set(self, **attributes: Attribute) -> None:
        """Each name gets the prefix `demask.`."""

    def fail(self, reason: str) -> None:
        pass

    def headers(self) -> tuple[tuple[str, str], ...]:
        """What makes this span the parent of another server's."""
        return ()

    def end(self) -> None:
        pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, DemaskError):
            self.fail(error.reason)
        elif isinstance(error, asyncio.CancelledError | GeneratorExit):
            self.set(cancelled=True)
        elif error:
            self.fail("INTERNAL")
        self.end()


class Tracer:
    def begin(self, name: str, headers: Mapping[str, str]) -> Span:
        """The span of a call that has arrived with these headers."""
        return Span()

    def close(self) -> None:
        """Sends the spans that are left."""


def make_tracer(role: str, options: TraceOptions) -> Tracer:
    endpoint = options.otlp_endpoint
    if endpoint is None:
        if options.otlp_protocol != TraceOptions.otlp_protocol:
            raise StartupError("--otlp-protocol needs --otlp-endpoint")
        return Tracer()
    if not _is_url(endpoint):
        raise StartupError("--otlp-endpoint must be a URL, such as http://localhost:4317")
    try:
        from demask_common.otlp import OtlpTracer
    except ImportError as error:
        message = f"--otlp-endpoint needs the extra demask[otel]: {error}"
        raise StartupError(message) from None
    return OtlpTracer(role, endpoint, options.otlp_protocol)


def _is_url(endpoint: str) -> bool:
    try:
        url = urlsplit(endpoint)
        return url.scheme in ("http", "https") and bool(url.hostname) and url.port != 0
    except ValueError:
        return False
