"""What rank 0 sends the other ranks. They may be on other hosts, so nothing here is pickled."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from demask.v1 import group_pb2 as pb
from demask_shard.running.packing import HostInputs
from demask_shard.server.link import Chore, Install, Sleep, Wake
from demask_shard.step.controls import Adjustments, Controls, CutOffs, HostAdjustments, Measure
from demask_shard.step.rows import HeadInputs, Rows
from demask_shard.step.segments import StepInputs

Order = HostInputs | list[HeadInputs] | pb.TransferOrder | Chore


def encode_order(order: Order) -> bytes:
    if isinstance(order, StepInputs):
        message = pb.Order(layers=pb.LaunchLayers(columns=_encode_arrays(order)))
    elif isinstance(order, list):
        message = pb.Order(head=pb.LaunchHead(waves=map(_encode_wave, order)))
    elif isinstance(order, pb.TransferOrder):
        message = pb.Order(transfer=order)
    elif isinstance(order, Install):
        message = pb.Order(install=str(order.path))
    elif isinstance(order, Sleep):
        message = pb.Order(sleep=True)
    else:
        message = pb.Order(wake=True)
    return message.SerializeToString()


def decode_order(data: bytes) -> Order:
    message = pb.Order.FromString(data)
    match message.WhichOneof("kind"):
        case "layers":
            return StepInputs._make(map(_decode_array, message.layers.columns))
        case "head":
            return [_decode_wave(wave) for wave in message.head.waves]
        case "transfer":
            return message.transfer
        case "install":
            return Install(Path(message.install))
        case "sleep":
            return Sleep()
        case "wake":
            return Wake()
    raise ValueError("rank 0 sent an order of an unknown kind")


def _encode_wave(wave: HeadInputs) -> pb.Wave:
    bitmasks = dict(zip(wave.bitmasks, _encode_arrays([*wave.bitmasks.values()]), strict=True))
    message = pb.Wave(columns=_encode_arrays(wave.rows), bitmasks=bitmasks)
    for controls in wave.controls:
        rows = range(len(wave.rows.tokens))[controls.rows]
        message.controls.add(
            start=rows.start,
            stop=rows.stop,
            cut_offs=pb.RowCutOffs(**controls.cut_offs._asdict()) if controls.cut_offs else None,
            adjustments=_encode_arrays(controls.adjustments or ()),
            wants_details=controls.wants_details,
            measure=controls.measure,
        )
    return message


def _decode_wave(wave: pb.Wave) -> HeadInputs:
    return HeadInputs(
        rows=Rows._make(map(_decode_array, wave.columns)),
        bitmasks={row: _decode_array(wave.bitmasks[row]) for row in sorted(wave.bitmasks)},
        controls=[_decode_controls(controls) for controls in wave.controls],
    )


def _decode_controls(message: pb.RowControls) -> Controls:
    cut_offs: CutOffs | None = None
    adjustments: HostAdjustments | None = None
    if message.HasField("cut_offs"):
        cut_offs = CutOffs(message.cut_offs.top_k, message.cut_offs.top_p, message.cut_offs.min_p)
    if message.adjustments:
        adjustments = Adjustments._make(map(_decode_array, message.adjustments))
    return Controls(
        slice(message.start, message.stop),
        cut_offs=cut_offs,
        adjustments=adjustments,
        wants_details=message.wants_details,
        measure=Measure(message.measure),
    )


def _encode_arrays(arrays: Sequence[NDArray[Any]]) -> list[pb.Array]:
    """A device takes only numbers of 32 bits, so wider ones lose nothing here."""
    messages = []
    for array in arrays:
        is_float = array.dtype.kind == "f"
        data = array.astype("<f4" if is_float else "<i4", copy=False).tobytes()
        messages.append(pb.Array(shape=array.shape, is_float=is_float, data=data))
    return messages


def _decode_array(message: pb.Array) -> NDArray[Any]:
    return np.frombuffer(message.data, "<f4" if message.is_float else "<i4").reshape(message.shape)
