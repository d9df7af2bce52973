"""Logs go to standard error. None holds a prompt, an answer, a cache salt or a key."""

import json
import logging
import sys
import threading
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from demask_common.options import option
from demask_common.stderr import wrap_foreign_lines

PACKAGES = ("demask_common", "demask_launcher", "demask_router", "demask_shard")
request_log = logging.getLogger("demask_common.requests")


@dataclass(frozen=True, kw_only=True)
class LogOptions:
    log_level: str = option(
        "info", "The least severe level shown.", choices=("debug", "info", "warning", "error")
    )
    log_format: str = option("text", "'json' writes one object per line.", choices=("text", "json"))
    log_requests: bool = option(True, "Log a line, with its id, as each request ends.")


class Formatter(logging.Formatter):
    """Adds a record's `fields`.

    Values are quoted as JSON in either format, so none can forge a line.
    """

    def __init__(self, process: str, as_json: bool) -> None:
        super().__init__(f"%(asctime)s %(levelname)-7s {process}: %(message)s", "%H:%M:%S")
        self._process, self.as_json = process, as_json

    def format(self, record: logging.LogRecord) -> str:
        details = getattr(record, "fields", {})
        if not self.as_json:
            pairs = [f"{name}={json.dumps(value)}" for name, value in details.items()]
            return " ".join([super().format(record), *pairs])
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        entry = {
            "time": time,
            "level": record.levelname.lower(),
            "process": self._process,
            "message": record.getMessage(),
            **details,
        }
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry)


def configure_logging(process: str, options: LogOptions, *, own_stderr: bool = False) -> None:
    """With `own_stderr`, the JSON format also covers what native code and children write there."""
    handler = logging.StreamHandler()
    handler.setFormatter(Formatter(process, options.log_format == "json"))
    if options.log_format == "json":
        _log_uncaught_exceptions()
        if own_stderr:
            wrap_foreign_lines(handler)
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    for package in PACKAGES:
        logging.getLogger(package).setLevel(options.log_level.upper())
    request_log.disabled = not options.log_requests


def _log_uncaught_exceptions() -> None:
    def report(*exc_info: Any) -> None:
        logging.getLogger(__name__).error("uncaught exception", exc_info=exc_info)

    def report_event(event: Any) -> None:
        if event.exc_type is not SystemExit:
            report(event.exc_type, event.exc_value, event.exc_traceback)

    sys.excepthook = report
    sys.unraisablehook = report_event
    threading.excepthook = report_event


def logs_as_json() -> bool:
    formatters = [handler.formatter for handler in logging.getLogger().handlers]
    return any(isinstance(formatter, Formatter) and formatter.as_json for formatter in formatters)
