"""Fills a model with weights, and packs those that its backend wants packed."""

import logging

import torch

from demask_shard.kernels.weights import WeightFormat
from demask_shard.models.layers.backend import Backend
from demask_shard.models.layers.linear import Matrix
from demask_shard.models.loading.sources import WeightSource
from demask_shard.models.loading.weights import load_weights
from demask_shard.models.model import Model

log = logging.getLogger(__name__)

# Packed copies take memory from the KV cache, so a model gets none if they would need more than
# this share of the card.
COPIES_SHARE = 0.1


def fill(model: Model, source: WeightSource, hashes: bool = True) -> str:
    """Loads the weights, and returns their digest if `hashes` is set. All ranks must call it."""
    backend = model.backend
    packs_experts = _packs_experts(model)
    drop_packed_copies(model)
    if packs_experts:
        for layer in model.expert_layers:
            layer.replace_unpacked()
    digest = load_weights(model.weight_copies(source.layout), source, backend.group, hashes)
    if packs_experts:
        _reload_badly_packed(model, source)
    make_packed_copies(model)
    return digest


def packs_anything(model: Model) -> bool:
    """Whether `fill` tries to pack any matrix. Packing moves weights, so graphs go stale."""
    return _packs_experts(model) or bool(_matrices_to_copy(model))


def make_packed_copies(model: Model) -> None:
    matrices = _matrices_to_copy(model)
    for matrix in matrices:
        matrix.make_packed_copy(model.backend.kernels)
    if _may_have_copies(model.backend):
        made = sum(matrix.packed_copy is not None for matrix in matrices)
        large = sum(matrix.gains_from_packing() for matrix in model.small_step_matrices())
        log.info("%d of %d large dense matrices have packed copies", made, large)


def drop_packed_copies(model: Model) -> None:
    for matrix in model.small_step_matrices():
        matrix.packed_copy = None


def bytes_of_packed_copies(model: Model) -> int:
    copies = [matrix.packed_copy for matrix in model.small_step_matrices()]
    return sum(copy.nbytes for copy in copies if copy is not None)


def _packs_experts(model: Model) -> bool:
    return model.backend.expert_format is WeightFormat.PACKED and bool(model.expert_layers)


def _may_have_copies(backend: Backend) -> bool:
    return backend.packs_weights and backend.device.type == "cuda"


def _matrices_to_copy(model: Model) -> list[Matrix]:
    backend = model.backend
    if not _may_have_copies(backend):
        return []
    matrices = [matrix for matrix in model.small_step_matrices() if matrix.gains_from_packing()]
    needed = sum(matrix.weight.nbytes for matrix in matrices) * 3 // 4
    allowed = COPIES_SHARE * torch.cuda.get_device_properties(backend.device).total_memory
    return matrices if needed <= allowed else []


def _reload_badly_packed(model: Model, source: WeightSource) -> None:
    """Loads again, in 16 bits, the experts' matrices that packing has moved too far."""
    backend = model.backend
    replaced = sum(layer.replace_badly_packed() for layer in model.expert_layers)
    # The ranks read together, so if one must read again, all do.
    replaced_anywhere = int(backend.group.all_reduce(torch.tensor(replaced, device=backend.device)))
    if replaced_anywhere:
        log.info("packing would change %d matrices too much; reading again", replaced_anywhere)
        load_weights(model.weight_copies(source.layout), source, backend.group, hashes=False)
    formats = [each.format for layer in model.expert_layers for each in (layer.gate_up, layer.down)]
    packed = formats.count(WeightFormat.PACKED)
    log.info("%d of the experts' %d matrices are packed in 12 bits", packed, len(formats))
