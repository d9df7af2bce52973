"""A ring of buffers in shared memory, which some warps fill while others read.

Both sides count the *turns* that they have taken. Turn n uses stage n % STAGES.
"""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma

# These fill a buffer in the background. Triton has renamed both since 3.6.
copy_async = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
copy_box_async = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared


class Ring(NamedTuple):
    buffers: gl.shared_memory_descriptor
    # Each stage has one barrier of either kind.
    filled: gl.shared_memory_descriptor
    emptied: gl.shared_memory_descriptor


@gluon.jit
def make_ring(
    buffers: gl.shared_memory_descriptor,
    STAGES: gl.constexpr,
    WRITERS: gl.constexpr,
    READERS: gl.constexpr,
) -> Ring:
    """A stage is filled when that many writers have said so, and emptied when all readers have."""
    filled = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    emptied = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(filled.index(stage), count=WRITERS)
        mbarrier.init(emptied.index(stage), count=READERS)
    return Ring(buffers, filled, emptied)


@gluon.jit
def await_empty(ring: Ring, turn: gl.tensor) -> gl.tensor:
    """Returns the turn's stage. On the first lap it does not wait."""
    stages: gl.constexpr = ring.emptied.shape[0]
    stage = turn % stages
    mbarrier.wait(ring.emptied.index(stage), (turn // stages + 1) & 1)
    return stage


@gluon.jit
def fill_when_copied(ring: Ring, stage: gl.tensor) -> None:
    """The stage counts as filled once every thread's `copy_async` has landed. Each is a writer."""
    async_copy.mbarrier_arrive(ring.filled.index(stage), increment_count=False)


@gluon.jit
def await_filled(ring: Ring, turn: gl.tensor) -> gl.tensor:
    """Returns the turn's stage."""
    stages: gl.constexpr = ring.filled.shape[0]
    stage = turn % stages
    mbarrier.wait(ring.filled.index(stage), (turn // stages) & 1)
    return stage


@gluon.jit
def release(ring: Ring, stage: gl.tensor) -> None:
    # Only one thread arrives, so all the reader's warps must finish first.
    tl.debug_barrier()
    mbarrier.arrive(ring.emptied.index(stage))
