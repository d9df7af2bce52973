"""Keeps the code that runs between two steps in the CPU's caches.

The GPU is idle while the host applies rules and packs the next step. After a whole step spent
launching kernels and waiting, that code has left the caches, and each NumPy call takes several
times as long. So the host, which has nothing else to do, runs the pure parts of it on made-up
results while it waits, and throws the outcome away.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence

from demask_shard.engine.waves import Wave
from demask_shard.running.packing import pack_lanes
from demask_shard.scheduling.budget import Schedule
from demask_shard.step.segments import Segment


def rehearsals(
    schedules: Sequence[Schedule],
    lanes: Sequence[Sequence[Segment]],
    lane_length: int,
    waves: Sequence[Wave],
) -> Iterator[Callable[[], object]]:
    """An endless round of short tasks. Short ones let the host notice soon that the GPU is done."""
    tasks: list[Callable[[], object]] = [wave.rehearse for wave in waves]
    tasks.append(lambda: pack_lanes(lanes, lane_length))
    jobs = [job for schedule in schedules for job in schedule.decoding]
    tasks.append(lambda: [(job.pages_lacking, job.prefilling) for job in jobs])
    return itertools.cycle(tasks)
