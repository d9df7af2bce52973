import os
import time
from collections.abc import Callable
from pathlib import Path

import torch

from demask_shard.server.link import Pause, ProfilingSet

MAX_STEPS = 200  # so that a forgotten profile cannot fill the memory
PAUSE = Pause(300)  # starting, stopping and writing a profile are all slow


class Profiler:
    """A PyTorch profile of this process. It holds times and kernel names, and no tokens."""

    def __init__(self, folder: str, tell_front: Callable[[Pause], None]) -> None:
        self._folder = folder
        self._tell_front = tell_front
        self._profile: torch.profiler.profile | None = None
        self._steps_left = 0

    def switch(self, on: bool) -> ProfilingSet:
        self._tell_front(PAUSE)
        if on == (self._profile is not None):
            problem = "a profile is already running" if on else "no profile is running"
            return ProfilingSet(error=problem)
        if self._profile is None:
            self._profile = torch.profiler.profile()
            self._steps_left = MAX_STEPS
            self._profile.start()
            return ProfilingSet()

        profile = self._profile
        self._profile = None
        if self._steps_left:
            profile.stop()
        self._steps_left = 0
        name = f"demask-{time.time_ns() // 1_000_000}-{os.getpid()}.json"
        path = Path(self._folder).resolve() / name
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
            profile.export_chrome_trace(str(path))
        except OSError as error:
            return ProfilingSet(error=f"cannot write {path}: {error.strerror}")
        return ProfilingSet(str(path))

    def count_step(self) -> None:
        if self._profile and self._steps_left:
            self._steps_left -= 1
            if not self._steps_left:
                self._tell_front(PAUSE)
                self._profile.stop()
