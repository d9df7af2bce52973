from collections.abc import Iterator
from contextlib import contextmanager

import grpc


class DemaskError(Exception):
    """A failed call. `code` is its gRPC status, and `message` names the cause."""

    def __init__(self, code: grpc.StatusCode, message: str) -> None:
        super().__init__(code, message)
        self.code, self.message = code, message

    def __str__(self) -> str:
        return f"{self.code.name}: {self.message}"


def invalid(message: str) -> DemaskError:
    return DemaskError(grpc.StatusCode.INVALID_ARGUMENT, message)


@contextmanager
def translating_errors() -> Iterator[None]:
    """Raises gRPC's errors as DemaskError."""
    try:
        yield
    except grpc.RpcError as error:
        raise DemaskError(error.code(), error.details() or "") from None
