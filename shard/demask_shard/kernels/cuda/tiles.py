"""Tiles of matrix products are tuned on an H100, and fitted to the card at hand.

A dot of 16-bit operands adds its terms in the same order under every tile, so the choice changes no
bit.
"""

import logging
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
import triton
from triton.testing import do_bench

log = logging.getLogger(__name__)


class Tile(NamedTuple):
    """The share of one matrix product that a program computes."""

    tokens: int
    outputs: int
    inputs: int  # channels per round of its loop
    warps: int
    stages: int


class PersistentTile(NamedTuple):
    """A tile for the experts' kernel in `hopper`, which fixes the other sizes itself."""

    tokens: int
    inputs: int


class DeviceInfo(NamedTuple):
    multiprocessors: int
    shared_bytes: int  # the shared memory that one program may use
    has_tma: bool  # The tensor memory accelerator copies whole tiles, from Hopper on.
    runs_persistent_kernels: bool  # those in `hopper`


# Triton's interpreter pretends to be this card. Unlike a real H100, it cannot run Gluon.
H100 = DeviceInfo(
    multiprocessors=132, shared_bytes=227 << 10, has_tma=True, runs_persistent_kernels=False
)
# Gluon is experimental, and a wrong barrier would hang the card. So the persistent kernels serve
# only under releases of Triton with which the tests of the same bits have passed on a GPU.
PROVEN_GLUON_RELEASES = ("3.6.",)


@cache
def device_info(device: torch.device) -> DeviceInfo:
    if device.type != "cuda":  # Triton's interpreter is running the kernels.
        return H100
    properties = torch.cuda.get_device_properties(device)
    gluon_is_proven = triton.__version__.startswith(PROVEN_GLUON_RELEASES)
    is_hopper = properties.major == 9
    if is_hopper and not gluon_is_proven:
        log.warning(
            "this card's fastest kernels need Triton 3.6, which comes with torch 2.11; "
            "under Triton %s, slower ones take their place",
            triton.__version__,
        )
    return DeviceInfo(
        multiprocessors=properties.multi_processor_count,
        shared_bytes=properties.shared_memory_per_block_optin,  # type: ignore[attr-defined]
        has_tma=properties.major >= 9,
        runs_persistent_kernels=is_hopper and gluon_is_proven,
    )


def stages_that_fit(
    stages: int, stage_bytes: int, device: torch.device, other_bytes: int = 0
) -> int:
    """How deep a pipeline the card's shared memory allows, up to `stages`."""
    room = device_info(device).shared_bytes - other_bytes
    return max(1, min(stages, room // stage_bytes))


def microseconds(launch: Callable[[], object], budget_ms: float = 1) -> float:
    """The median time of a launch that finds nothing in the L2 cache."""
    return 1000 * float(do_bench(launch, warmup=0, rep=budget_ms, return_mode="median"))
