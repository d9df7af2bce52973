from collections.abc import Sequence
from enum import StrEnum

import grpc

from demask.errors import DemaskError, Reason


class ExitReason(StrEnum):
    """Why a server exits. Its parent decides by this and by the flags, never by the words."""

    CANNOT_LISTEN = "CANNOT_LISTEN"  # Another port may do.
    HUNG = "HUNG"  # Another process may do.
    OTHER = "OTHER"


class FatalError(Exception):
    """A server must exit. The message is for the operator, and is shown without a traceback.

    `flags` are those at fault, spelled as on the command line.
    """

    def __init__(
        self, message: str, *, reason: ExitReason = ExitReason.OTHER, flags: Sequence[str] = ()
    ) -> None:
        super().__init__(message)
        self.reason = reason
        self.flags = tuple(flags)


class StartupError(FatalError):
    """A server cannot start with the options or files that it was given."""


def caller_too_slow(what: str, timeout: float) -> DemaskError:
    message = f"{what} within {timeout:g} s (--caller-timeout)"
    return DemaskError(grpc.StatusCode.DEADLINE_EXCEEDED, message, Reason.CALLER_TOO_SLOW)
