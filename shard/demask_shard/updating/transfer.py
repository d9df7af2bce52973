"""Writes an update, from a folder or from a trainer, as one safetensors file in memory."""

import math
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from copy import copy
from pathlib import Path

import grpc
import torch
from torch import Tensor

from demask.broadcast import Entry, Receiver, safetensors_header
from demask.errors import DemaskError, Reason
from demask.v1 import admin_pb2 as pb
from demask_common.errors import StartupError
from demask_shard.models.loading.adapter import LoraAdapter
from demask_shard.models.loading.checkpoint import ADAPTER_FILES, INDEX, SINGLE_FILE, Checkpoint
from demask_shard.models.loading.files import SavedTensor
from demask_shard.models.loading.read_ahead import SPAN_BYTES, STREAMS
from demask_shard.models.loading.sources import SafetensorsSource, tensors_of
from demask_shard.running.memory import free_host_bytes
from demask_shard.updating.served import Served

HOST_SHARE = 0.9  # of free memory. The shard needs the rest to go on serving.


def receive_tensors(request: pb.StageWeightsRequest, path: Path) -> None:
    trainer = request.update.trainer
    try:
        receiver = Receiver(trainer.host, trainer.port, request.rank, request.world_size)
        with _file_of(receiver.size, path) as descriptor:
            offset = 0
            for piece in receiver.pieces():
                _write(descriptor, piece, offset)
                offset += len(piece)
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        message = f"the tensors of the trainer at {trainer.host} did not arrive: {cause}"
        raise DemaskError(grpc.StatusCode.UNAVAILABLE, message, Reason.TRANSFER_FAILED) from None


def copy_folder(update: pb.UpdateWeightsRequest, served: Served, path: Path) -> None:
    """A trainer may overwrite or delete its folder at any time, so the ranks never read that."""
    checkpoint, adapter = _open(update, served)
    tensors = tensors_of(checkpoint, adapter, served.dtype)
    SafetensorsSource(checkpoint, tensors)  # It refuses wrong names and shapes before the copy.

    entries = {name: Entry(each.dtype, each.shape, each.nbytes) for name, each in tensors.items()}
    header = safetensors_header(entries)
    size = len(header) + sum(saved.nbytes for saved in tensors.values())
    with _file_of(size, path) as descriptor:
        _write(descriptor, torch.frombuffer(bytearray(header), dtype=torch.uint8), 0)
        threads = ThreadPoolExecutor(STREAMS)
        try:
            copies = []
            offset = len(header)
            for saved in tensors.values():
                for part in _parts_of(saved):
                    copies.append(threads.submit(_copy_part, saved, part, descriptor, offset))
                    offset += len(part)
            for each in copies:
                each.result()
        finally:
            threads.shutdown(cancel_futures=True)


def _open(update: pb.UpdateWeightsRequest, served: Served) -> tuple[Checkpoint, LoraAdapter | None]:
    adapter = LoraAdapter(update.adapter) if update.adapter else None
    if not update.folder:
        return copy(served.checkpoint), adapter
    folder = Path(update.folder)
    if folder.is_file():
        raise StartupError(f"{folder} is a file; give the folder that holds it")
    if not folder.is_dir():
        raise StartupError(f"the shard sees no folder {folder}")

    checkpoint = served.checkpoint.with_files_in(folder)
    if adapter is None and any(map(checkpoint.has, ADAPTER_FILES)):
        if not (checkpoint.has(SINGLE_FILE) or checkpoint.has(INDEX)):
            return copy(served.checkpoint), LoraAdapter(folder)
        raise StartupError(f"{folder} holds weights and an adapter; name it as the adapter too")
    if checkpoint.has("config.json"):
        served.check_description(Checkpoint(str(folder), is_adapted=True))
    return checkpoint, adapter


def _parts_of(saved: SavedTensor) -> Iterator[range]:
    """Ranges of its bytes, in whole rows, since an adapter is merged by rows."""
    if saved.nbytes:
        step = math.ceil(SPAN_BYTES / saved.row_bytes) * saved.row_bytes
        for start in range(0, saved.nbytes, step):
            yield range(start, min(start + step, saved.nbytes))


def _copy_part(saved: SavedTensor, part: range, descriptor: int, offset: int) -> None:
    buffer = torch.empty(len(part), dtype=torch.uint8)
    saved.file.read_into(buffer, saved.offset + part.start)
    _write(descriptor, buffer, offset)


def _write(descriptor: int, buffer: Tensor, offset: int) -> None:
    data = buffer.numpy().data
    while data:
        count = os.pwrite(descriptor, data, offset)
        data = data[count:]
        offset += count


@contextmanager
def _file_of(size: int, path: Path) -> Iterator[int]:
    """Opens the file, if the host has room for so many bytes."""
    room = int(free_host_bytes() * HOST_SHARE)
    if size > room:
        message = (
            f"an update waits in the host's memory, which has room for {room / 2**30:.1f} "
            f"of its {size / 2**30:.1f} GiB"
        )
        raise DemaskError(grpc.StatusCode.FAILED_PRECONDITION, message, Reason.OUT_OF_MEMORY)
    with path.open("r+b", buffering=0) as file:
        yield file.fileno()
