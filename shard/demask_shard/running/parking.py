"""Frees the memory behind weights and brings it back. The tensors and their views stay valid."""

from collections.abc import Iterable

import torch
from torch import UntypedStorage

from demask_shard.models.loading.weights import WeightCopy


class WeightMemory:
    """The memory that some copies fill. It moves when it is freed, so graphs over it go stale."""

    def __init__(self, copies: Iterable[WeightCopy]) -> None:
        tensors = (each for copy in copies for each in copy.destination if each is not None)
        storages = (tensor.untyped_storage() for tensor in tensors)
        self._storages = list({storage.data_ptr(): storage for storage in storages}.values())
        self._sizes = [storage.nbytes() for storage in self._storages]
        self._parked: list[UntypedStorage] = []
        self.nbytes = sum(self._sizes)

    def free(self) -> None:
        for storage in self._storages:
            storage.resize_(0)

    def park(self) -> None:
        """Frees it, and keeps its contents in the host's memory."""
        for storage in self._storages:
            self._parked.append(torch.UntypedStorage(storage.nbytes()).copy_(storage))
            storage.resize_(0)

    def drop_parked(self) -> None:
        self._parked = []

    def allocate(self) -> None:
        """The memory gets back any contents that were parked."""
        for storage, size in zip(self._storages, self._sizes, strict=True):
            storage.resize_(size)
        for storage, parked in zip(self._storages, self._parked, strict=False):
            storage.copy_(parked)
        self.drop_parked()
