"""What a router and a shard both know of updates to the weights."""

import time

from demask.errors import Reason, invalid
from demask.v1 import admin_pb2 as pb
from demask_common.checks import refuse_unknown_fields

MAX_VERSION_CHARACTERS = 128
MAX_PATH_CHARACTERS = 4096


def check_update(update: pb.UpdateWeightsRequest) -> None:
    refuse_unknown_fields(update)
    if len(update.version) > MAX_VERSION_CHARACTERS or not update.version.isprintable():
        message = f"version must have at most {MAX_VERSION_CHARACTERS} printable characters"
        raise invalid(message, "version")
    for field, path in (("folder", update.folder), ("adapter", update.adapter)):
        if len(path) > MAX_PATH_CHARACTERS or "\0" in path:
            raise invalid(f"{field} is not a path", field)

    has_files = bool(update.folder or update.adapter)
    if not update.HasField("trainer"):
        if not has_files:
            message = "the weights are missing: set folder, adapter or trainer"
            raise invalid(message, "folder", Reason.MISSING_REQUIRED_PARAMETER)
    elif has_files:
        raise invalid("a trainer's tensors go with neither a folder nor an adapter", "trainer")
    elif not (update.trainer.host and 0 < update.trainer.port < 65536):
        raise invalid("trainer needs a host, and a port from 1 to 65535", "trainer")


def update_number_after(latest: int) -> int:
    """Numbers follow the clock, so that they also order updates that came by different routers."""
    return max(time.time_ns() // 1000, latest + 1)
