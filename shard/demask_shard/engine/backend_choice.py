"""From options to the device, the dtype and the experts' format of one rank."""

import torch

from demask_common.errors import StartupError
from demask_shard.engine.device import count_gpus_for, open_gpu
from demask_shard.engine.options import EngineOptions
from demask_shard.kernels import kernels_for
from demask_shard.kernels.weights import WeightFormat
from demask_shard.models.layers.backend import Backend
from demask_shard.models.loading.checkpoint import Checkpoint
from demask_shard.parallel.group import Group
from demask_shard.parallel.split import Split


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
    if options.pack_weights:
        _check_packing(checkpoint, options, dtype)
    expert_format = wide_expert_format(options)
    if options.quantization == "fp8":
        _check_fp8(checkpoint, device)
        expert_format = WeightFormat.FP8_ROWS
    elif _may_keep_fp8_experts(checkpoint, device):
        # Only the files can confirm this. Assuming the smaller format refuses no model that fits.
        expert_format = WeightFormat.FP8_ROWS
    return Backend(
        device=device,
        dtype=dtype,
        kernels=kernels_for(device),
        split=split,
        group=group,
        expert_format=expert_format,
    )


def wide_expert_format(options: EngineOptions) -> WeightFormat:
    """The format of experts that are not held in FP8."""
    return WeightFormat.PACKED if options.pack_weights else WeightFormat.PLAIN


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


def _may_keep_fp8_experts(checkpoint: Checkpoint, device: torch.device) -> bool:
    scheme = checkpoint.fp8_scheme
    return bool(checkpoint.config.moe and scheme and scheme.by_rows) and runs_fp8(device)


def runs_fp8(device: torch.device) -> bool:
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 9)


def _check_packing(checkpoint: Checkpoint, options: EngineOptions, dtype: torch.dtype) -> None:
    if not checkpoint.config.moe:
        raise StartupError(f"--pack-weights applies to experts, and {checkpoint.name} has none")
    if options.quantization == "fp8":
        raise StartupError("--pack-weights cannot go with --quantization fp8: choose one")
    if dtype != torch.bfloat16:
        raise StartupError("--pack-weights needs --dtype bfloat16")


def _check_fp8(checkpoint: Checkpoint, device: torch.device) -> None:
    if not checkpoint.config.moe:
        raise StartupError(f"--quantization fp8 applies to experts, and {checkpoint.name} has none")
    if not runs_fp8(device):
        raise StartupError(
            "--quantization fp8 needs compute capability 8.9 or more, "
            f"which {torch.cuda.get_device_name(device)} lacks"
        )
