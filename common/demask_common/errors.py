import grpc

from demask.errors import DemaskError, Reason


class FatalError(Exception):
    """A server must exit. The message is for the operator, and is shown without a traceback."""


class StartupError(FatalError):
    """A server cannot start with the options or files that it was given."""


def caller_too_slow(what: str, timeout: float) -> DemaskError:
    message = f"{what} within {timeout:g} s (--caller-timeout)"
    return DemaskError(grpc.StatusCode.DEADLINE_EXCEEDED, message, Reason.CALLER_TOO_SLOW)
