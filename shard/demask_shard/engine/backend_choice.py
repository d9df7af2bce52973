"""From options to the device, the dtype and the weights' formats of one rank."""

import logging
from dataclasses import replace

import torch

from demask_common.errors import StartupError
from demask_shard.engine.device import count_gpus_for, open_gpu
from demask_shard.engine.options import EngineOptions
from demask_shard.kernels import kernels_for
from demask_shard.kernels.weights import WeightFormat
from demask_shard.models.layers.backend import Backend
from demask_shard.models.loading.checkpoint import Checkpoint
from demask_shard.models.loading.parts import Part, parts_of
from demask_shard.models.loading.sources import SafetensorsSource
from demask_shard.parallel.group import Group
from demask_shard.parallel.split import Split

log = logging.getLogger(__name__)


def choose_backend(checkpoint: Checkpoint, options: EngineOptions, group: Group) -> Backend:
    split = Split(
        group.rank,
        ranks=options.tp,
        expert_groups=options.ep,
        attention_groups=options.dp_attention,
    )
    device = _choose_device(options, group)
    if options.dtype != "auto":
        dtype = getattr(torch, options.dtype)
    else:
        dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    if options.quantization == "fp8" and not _runs_fp8(device):
        raise StartupError(
            "--quantization fp8 needs compute capability 8.9 or more, "
            f"which {torch.cuda.get_device_name(device)} lacks"
        )
    backend = Backend(
        device=device,
        dtype=dtype,
        kernels=kernels_for(device),
        split=split,
        group=group,
        packs_weights=_packs_weights(options, device, dtype),
    )
    # Only the files can confirm this. Assuming the smaller format refuses no model that fits.
    scheme = checkpoint.fp8_scheme
    may_keep_fp8 = scheme and scheme.by_rows and _runs_fp8(device)
    return _with_fp8(backend, set(Part) if options.quantization == "fp8" or may_keep_fp8 else set())


def fit_to_files(backend: Backend, source: SafetensorsSource) -> Backend:
    """Keeps in 8 bits the parts of an FP8 checkpoint that need not be rounded again."""
    kept = set()
    for part in parts_of(source.layout):
        if not _runs_fp8(backend.device):
            log.info("the %s are expanded: 8-bit ones need compute capability 8.9 or more", part)
        elif inexact := source.without_row_scales(part):
            log.info(
                "the %s are expanded, because %s is not FP8 with one scale for a whole row; "
                "--quantization fp8 would round them to 8 bits",
                part,
                inexact,
            )
        else:
            log.info("the %s stay in 8 bits, as they are stored", part)
            kept.add(part)
    return _with_fp8(backend, kept)


def _with_fp8(backend: Backend, parts: set[Part]) -> Backend:
    expert_format = WeightFormat.PACKED if backend.packs_weights else WeightFormat.PLAIN
    if Part.EXPERTS in parts:
        expert_format = WeightFormat.FP8_ROWS
    dense_format = WeightFormat.FP8_ROWS if Part.DENSE_LAYERS in parts else WeightFormat.PLAIN
    return replace(backend, expert_format=expert_format, dense_format=dense_format)


def _choose_device(options: EngineOptions, group: Group) -> torch.device:
    gpus = count_gpus_for(options.device)
    if not gpus:
        return torch.device("cpu")
    if group.ranks_per_node > gpus and not options.ranks_share_gpu:
        needed = "as many GPUs" if group.nodes == 1 else f"{group.ranks_per_node} GPUs on each host"
        raise StartupError(
            f"--tp {options.tp} needs {needed}, but PyTorch sees {gpus}", flags=["--tp"]
        )
    return open_gpu(0 if options.ranks_share_gpu else group.local_rank)


def _runs_fp8(device: torch.device) -> bool:
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 9)


def _packs_weights(options: EngineOptions, device: torch.device, dtype: torch.dtype) -> bool:
    if options.pack_weights is None:
        # Hopper is the only generation on which packing has been timed.
        is_hopper = device.type == "cuda" and torch.cuda.get_device_capability(device) == (9, 0)
        return is_hopper and dtype == torch.bfloat16
    if options.pack_weights and dtype != torch.bfloat16:
        raise StartupError("--pack-weights needs --dtype bfloat16")
    return options.pack_weights
