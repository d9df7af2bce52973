"""The process that fetches and checks updates.

In a rank, this work would share the interpreter with the steps, and a transfer that broke could
take the shard down.
"""

import contextlib
import gc
import pickle
import time

import grpc
import torch

from demask.errors import DemaskError, Reason
from demask_common.errors import StartupError
from demask_common.logs import configure_logging
from demask_shard.server.link import BlockingLink, Done, Stage, Staged, StagerSetup
from demask_shard.updating.checking import check_update_file
from demask_shard.updating.served import Served
from demask_shard.updating.transfer import copy_folder, receive_tensors


def main(descriptor: int) -> None:
    torch.set_num_threads(1)  # The work is spread over threads of its own.
    link = BlockingLink(descriptor)
    with contextlib.suppress(EOFError, ConnectionError):
        setup: StagerSetup = link.receive()
        configure_logging("shard", setup.logs)
        served: Served = pickle.loads(setup.served)
        gc.freeze()  # An update makes many objects, and each collection would visit torch's too.
        link.send(Done())
        while True:
            try:
                link.send(stage(link.receive(), served))
            except DemaskError as error:
                link.send(error)


def stage(order: Stage, served: Served) -> Staged:
    update = order.request.update
    began = time.monotonic()
    try:
        if update.HasField("trainer"):
            receive_tensors(order.request, order.path)
        else:
            copy_folder(update, served, order.path)
        arrived = time.monotonic()
        digest = check_update_file(order.path, served)
    except StartupError as error:
        message = f"the update is refused: {error}"
        raise DemaskError(grpc.StatusCode.INVALID_ARGUMENT, message, Reason.BAD_WEIGHTS) from None
    return Staged(
        digest, transfer_seconds=arrived - began, check_seconds=time.monotonic() - arrived
    )
