"""What a rank does to its idle engine for the admin service: new weights, sleep and waking."""

import gc
from copy import copy
from pathlib import Path

import grpc
import torch

from demask.errors import DemaskError, Reason
from demask_shard.decoding.loops import LOOPS
from demask_shard.engine.engine import Engine
from demask_shard.engine.filling import drop_packed_copies, fill, make_packed_copies, packs_anything
from demask_shard.engine.model_setup import LoadedModel
from demask_shard.engine.options import EngineOptions
from demask_shard.engine.startup import make_runner
from demask_shard.models.loading.checkpoint import Checkpoint
from demask_shard.models.loading.files import WeightsFile
from demask_shard.models.loading.sources import SafetensorsSource
from demask_shard.running.memory import free_host_bytes
from demask_shard.running.parking import WeightMemory


class Upkeep:
    """All ranks must make each call together. One that raises DemaskError has changed nothing."""

    def __init__(
        self, engine: Engine, checkpoint: Checkpoint, loaded: LoadedModel, options: EngineOptions
    ) -> None:
        self._engine = engine
        self._checkpoint = checkpoint
        self._model = loaded.model
        self._layout = loaded.layout
        self._options = options
        self._is_on_gpu = self._model.backend.device.type == "cuda"
        # These three describe a sleep.
        self._parked: WeightMemory | None = None
        self._freed_gpu_bytes = 0
        self._update_on_waking: Path | None = None

    def install(self, path: Path) -> None:
        """Takes the weights of a safetensors file that has been checked.

        During a sleep, the file is read on waking, and must last until then.
        """
        if self._parked:
            self._parked.drop_parked()
            self._update_on_waking = path
        elif packs_anything(self._model):
            # The new weights decide which matrices can be packed, so some may move.
            self._drop_runner()
            self._fill(path)
            self._restore_runner()
        else:
            self._fill(path)
            self._engine.groups.forget_prefixes()

    def sleep(self) -> None:
        weights = WeightMemory(self._model.weight_copies(self._layout))
        if self._is_on_gpu:
            needed = weights.nbytes * self._model.backend.group.ranks_per_node
            self._require(needed, free_host_bytes(), "sleeping", "the host's")
        reserved = self._reserved_gpu_bytes()
        self._drop_runner()
        drop_packed_copies(self._model)
        weights.park()
        self._parked = weights
        self._freed_gpu_bytes = reserved - self._reserved_gpu_bytes()
        # Rank 0 tells the trainer that the memory is free, so it must be free on every rank.
        self._model.backend.group.barrier(self._model.backend.device)

    def wake(self) -> None:
        assert self._parked
        if self._is_on_gpu:
            self._require(self._freed_gpu_bytes, torch.cuda.mem_get_info()[0], "waking", "a GPU's")
        self._parked.allocate()
        self._parked = None
        if self._update_on_waking:
            self._fill(self._update_on_waking)
            self._update_on_waking = None
        else:
            make_packed_copies(self._model)
        self._restore_runner()

    def _fill(self, path: Path) -> None:
        source = SafetensorsSource(copy(self._checkpoint), WeightsFile(path).tensors)
        fill(self._model, source, hashes=False)

    def _drop_runner(self) -> None:
        """The KV cache and the graphs go with it."""
        self._engine.groups.forget_prefixes()
        self._engine.runner.transfers.close()
        del self._engine.runner
        gc.unfreeze()
        gc.collect()

    def _restore_runner(self) -> None:
        loop = LOOPS[self._checkpoint.family.loop]
        self._engine.runner = make_runner(self._model, loop, self._engine.limits, self._options)
        gc.freeze()

    def _reserved_gpu_bytes(self) -> int:
        """It first gives back what PyTorch only keeps for later."""
        if not self._is_on_gpu:
            return 0
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    def _require(self, needed: int, free: int, purpose: str, whose: str) -> None:
        """All ranks refuse if one lacks the room."""
        backend = self._model.backend
        own = torch.tensor([needed - free], device=backend.device)
        lacking = int(backend.group.all_gather(own).max())
        if lacking > 0:
            message = (
                f"{purpose} needs {needed / 2**30:.1f} GiB of {whose} memory, "
                f"and {lacking / 2**30:.1f} GiB of that is not free"
            )
            raise DemaskError(grpc.StatusCode.FAILED_PRECONDITION, message, Reason.OUT_OF_MEMORY)
