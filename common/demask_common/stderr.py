"""Keeps standard error all JSON, although C++ libraries and child processes write to it too."""

import atexit
import json
import logging
import os
import re
import sys
import threading
from typing import TextIO

STDERR = 2
# The lines of gRPC and PyTorch open with their level and the date, as in "E0102 15:04:05.000".
NATIVE_LEVEL = re.compile(r"\[?([IWEF])\d{3,4} ")
LEVELS = {"I": logging.INFO, "W": logging.WARNING, "E": logging.ERROR, "F": logging.CRITICAL}
FLUSH_SECONDS = 1


def wrap_foreign_lines(handler: "logging.StreamHandler[TextIO]") -> None:
    """Gives the handler the real standard error, and everyone else a pipe that leads to it."""
    handler.setStream(os.fdopen(os.dup(STDERR), "w", encoding="utf-8"))
    reading, writing = os.pipe()
    os.dup2(writing, STDERR)
    os.close(writing)
    relay = threading.Thread(target=_relay, args=(reading, handler), daemon=True)
    relay.start()
    atexit.register(_flush, relay)


def _relay(descriptor: int, handler: "logging.StreamHandler[TextIO]") -> None:
    with os.fdopen(descriptor, encoding="utf-8", errors="replace") as pipe:
        for line in filter(None, map(str.strip, pipe)):
            handler.handle(_record_of(line))


def _record_of(line: str) -> logging.LogRecord:
    native = NATIVE_LEVEL.match(line)
    level = LEVELS[native[1]] if native else logging.WARNING
    record = logging.LogRecord("stderr", level, "", 0, line, None, None)
    try:
        entry = json.loads(line)
    except (ValueError, RecursionError):
        return record
    if isinstance(entry, dict):
        # It is a child's log line, whose time, level, process and message replace ours.
        record.fields = entry
    return record


def _flush(relay: threading.Thread) -> None:
    """Closes our end of the pipe, so that the relay ends once it has passed everything on."""
    sys.stderr.flush()
    os.dup2(os.open(os.devnull, os.O_WRONLY), STDERR)
    relay.join(FLUSH_SECONDS)
