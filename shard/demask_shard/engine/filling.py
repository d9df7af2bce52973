"""Fills a model with weights, and packs those that its backend wants packed."""

import logging

import torch

from demask_shard.kernels.weights import WeightFormat
from demask_shard.models.loading.sources import WeightSource
from demask_shard.models.loading.weights import load_weights
from demask_shard.models.model import Model

log = logging.getLogger(__name__)

# Packed copies take memory from the KV cache, so a model gets none if they would need more than
# this share of the card.
COPIES_SHARE = 0.1


def fill(model: Model, source: WeightSource, hashes: bool = True) -> str:
    """Loads the weights, and returns their digest if it `hashes`. All ranks must call it together.

    Packed weights may move, so graphs over them go stale.
    """
    backend = model.backend
    packs_experts = backend.expert_format is WeightFormat.PACKED and model.expert_layers
    drop_packed_copies(model)
    if packs_experts:
        for layer in model.expert_layers:
            layer.replace_unpacked()
    digest = load_weights(model.weight_copies(source.layout), source, backend.group, hashes)
    if packs_experts:
        _reload_badly_packed(model, source)
    make_packed_copies(model)
    return digest


def make_packed_copies(model: Model) -> None:
    backend = model.backend
    matrices = [matrix for matrix in model.small_step_matrices() if matrix.gains_from_packing()]
    if not (matrices and backend.packs_weights and backend.device.type == "cuda"):
        return
    needed = sum(matrix.weight.values.nbytes for matrix in matrices) * 3 // 4
    if needed > COPIES_SHARE * torch.cuda.get_device_properties(backend.device).total_memory:
        log.info("dense matrices get no packed copies, which would take %.2f GiB", needed / 2**30)
        return
    for matrix in matrices:
        matrix.make_packed_copy(backend.kernels)
    made = sum(matrix.packed_copy is not None for matrix in matrices)
    log.info("%d of %d large dense matrices have packed copies", made, len(matrices))


def drop_packed_copies(model: Model) -> None:
    for matrix in model.small_step_matrices():
        matrix.packed_copy = None


def bytes_of_packed_copies(model: Model) -> int:
    copies = [matrix.packed_copy for matrix in model.small_step_matrices()]
    return sum(copy.nbytes for copy in copies if copy is not None)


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
