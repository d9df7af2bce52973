class FatalError(Exception):
    """A server must exit. The message is for the operator, and is shown without a traceback."""


class StartupError(FatalError):
    """A server cannot start with the options or files that it was given."""
