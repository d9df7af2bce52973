"""Failed calls. Programs decide by an error's code, reason and field, and never by its words."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from enum import StrEnum
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from google.rpc import error_details_pb2, status_pb2

DOMAIN = "demask"
DETAILS_KEY = "grpc-status-details-bin"  # the trailer in which gRPC carries a google.rpc.Status


class Reason(StrEnum):
    """Why a call failed. Over HTTP, an error's `code` is its reason in lower case."""

    # The request must change.
    INVALID_VALUE = "INVALID_VALUE"
    MISSING_REQUIRED_PARAMETER = "MISSING_REQUIRED_PARAMETER"
    UNKNOWN_PARAMETER = "UNKNOWN_PARAMETER"
    UNSUPPORTED_PARAMETER = "UNSUPPORTED_PARAMETER"
    CONTEXT_LENGTH_EXCEEDED = "CONTEXT_LENGTH_EXCEEDED"
    REQUEST_TOO_LARGE = "REQUEST_TOO_LARGE"
    MODEL_NOT_FOUND = "MODEL_NOT_FOUND"
    INVALID_API_KEY = "INVALID_API_KEY"
    UNKNOWN_URL = "UNKNOWN_URL"
    CALLER_TOO_SLOW = "CALLER_TOO_SLOW"
    ADMIN_OFF = "ADMIN_OFF"
    BAD_WEIGHTS = "BAD_WEIGHTS"
    # The same request may succeed later.
    OVERLOADED = "OVERLOADED"
    RATE_LIMIT_EXCEEDED = "RATE_LIMIT_EXCEEDED"
    DRAINING = "DRAINING"
    NO_READY_SHARD = "NO_READY_SHARD"
    SHARDS_FAILED = "SHARDS_FAILED"
    UPDATE_IN_PROGRESS = "UPDATE_IN_PROGRESS"
    OUT_OF_MEMORY = "OUT_OF_MEMORY"
    TRANSFER_FAILED = "TRANSFER_FAILED"
    # Only a shard says these, to a router.
    LOADING = "LOADING"
    OTHER_MODEL = "OTHER_MODEL"
    PAUSED = "PAUSED"
    # The model computed NaN or infinity.
    NOT_FINITE = "NOT_FINITE"


class DemaskError(Exception):
    """A failed call.

    `code` is its gRPC status, and `message` names the cause for a person. `reason` is one of
    `Reason`, or else the code's name, as when gRPC itself ended the call. `field` is the path of
    the request's field that is at fault, such as "messages[2].role", or None. `retry_after` is
    the seconds to wait before trying again, if the server knows them.
    """

    def __init__(
        self,
        code: grpc.StatusCode,
        message: str,
        reason: str = "",
        field: str | None = None,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message
        self.reason = str(reason) or code.name
        self.field = field
        self.retry_after = retry_after

    def __str__(self) -> str:
        return f"{self.code.name}: {self.message}"

    def trailers(self) -> tuple[tuple[str, bytes]]:
        """The reason, the field and the wait in gRPC's standard form, for any language."""
        info = error_details_pb2.ErrorInfo(reason=self.reason, domain=DOMAIN)
        if self.field:
            info.metadata["field"] = self.field
        status = status_pb2.Status(code=self.code.value[0], message=self.message)
        status.details.add().Pack(info)
        if self.field:
            bad_request = error_details_pb2.BadRequest()
            bad_request.field_violations.add(field=self.field, reason=self.reason)
            status.details.add().Pack(bad_request)
        if self.retry_after is not None:
            retry = error_details_pb2.RetryInfo()
            retry.retry_delay.FromTimedelta(timedelta(seconds=self.retry_after))
            status.details.add().Pack(retry)
        return ((DETAILS_KEY, status.SerializeToString()),)

    @classmethod
    def from_rpc(cls, error: grpc.RpcError) -> "DemaskError":
        info, retry = _details_of(error)
        has_delay = retry.HasField("retry_delay")
        return cls(
            error.code(),
            error.details() or "",
            reason=info.reason,
            field=info.metadata.get("field"),
            retry_after=retry.retry_delay.ToTimedelta().total_seconds() if has_delay else None,
        )


def invalid(message: str, field: str | None, reason: Reason = Reason.INVALID_VALUE) -> DemaskError:
    return DemaskError(grpc.StatusCode.INVALID_ARGUMENT, message, reason, field)


def unsupported(message: str, field: str) -> DemaskError:
    """For a field that could change the answer, and that this model or engine cannot honour."""
    return invalid(message, field, Reason.UNSUPPORTED_PARAMETER)


@contextmanager
def translating_errors() -> Iterator[None]:
    """Raises gRPC's errors as DemaskError."""
    try:
        yield
    except grpc.RpcError as error:
        raise DemaskError.from_rpc(error) from None


@contextmanager
def calling(address: str) -> Iterator[None]:
    """As `translating_errors`, with advice for a call that reached no router."""
    try:
        yield
    except grpc.RpcError as rpc_error:
        error = DemaskError.from_rpc(rpc_error)
        if error.reason == grpc.StatusCode.UNAVAILABLE.name:
            advice = (
                f"Check that a router is running, and that {address} is its gRPC port (--port) "
                "and not its HTTP port (--http-port)"
            )
        elif error.reason == grpc.StatusCode.UNIMPLEMENTED.name:
            advice = f"Check that {address} is a router, not a shard, and as new as this client"
        else:
            raise error from None
        raise DemaskError(error.code, f"{error.message}. {advice}") from None


def _details_of(
    error: grpc.RpcError,
) -> tuple[error_details_pb2.ErrorInfo, error_details_pb2.RetryInfo]:
    """They are empty if the server is of an older release, or a proxy or gRPC ended the call."""
    info, retry = error_details_pb2.ErrorInfo(), error_details_pb2.RetryInfo()
    trailers: Any = error.trailing_metadata()
    for key, value in trailers or ():
        if key != DETAILS_KEY:
            continue
        try:
            for detail in status_pb2.Status.FromString(value).details:
                detail.Unpack(info)
                detail.Unpack(retry)
        except DecodeError:
            break
    return info, retry
