import logging
from dataclasses import dataclass

from demask_common.options import option

PACKAGES = ("demask_common", "demask_launcher", "demask_router", "demask_shard")


@dataclass(frozen=True, kw_only=True)
class LogOptions:
    log_level: str = option("info", "'debug' adds a line per request.", choices=("debug", "info", "warning", "error"))


def configure_logging(process: str, options: LogOptions) -> None:
    """Logs to standard error. No log holds a prompt or an answer."""
    logging.basicConfig(format=f"%(asctime)s %(levelname)-7s {process}: %(message)s", datefmt="%H:%M:%S")
    for package in PACKAGES:
        logging.getLogger(package).setLevel(options.log_level.upper())
