import os
import time
from pathlib import Path

import torch

from demask_shard.server.link import ProfilingSet

MAX_STEPS = 200  # so that a forgotten profile cannot fill the memory


class Profiler:
    """A PyTorch profile of this process. It holds times and kernel names, and no tokens."""

    def __init__(self, folder: str | None) -> None:
        self._folder = folder
        self._profile: torch.profiler.profile | None = None
        self._steps_left = 0

    def switch(self, on: bool) -> ProfilingSet:
        if self._folder is None:
            return ProfilingSet(error="profiling is off; start the shard with --profile-dir")
        if on == (self._profile is not None):
            return ProfilingSet(error="a profile is already running" if on else "no profile is running")
        if self._profile is None:
            self._profile, self._steps_left = torch.profiler.profile(), MAX_STEPS
            self._profile.start()
            return ProfilingSet()

        profile, self._profile = self._profile, None
        if self._steps_left:
            profile.stop()
        self._steps_left = 0
        path = Path(self._folder).resolve() / f"demask-{time.time_ns() // 1_000_000}-{os.getpid()}.json"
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
                self._profile.stop()
