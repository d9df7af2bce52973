"""From options to this rank's share of a model, with its weights loaded."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import torch

from demask_common.errors import StartupError
from demask_shard.engine.device import count_gpus_for, open_gpu
from demask_shard.engine.options import EngineOptions
from demask_shard.kernels import kernels_for
from demask_shard.kernels.weights import WeightFormat
from demask_shard.models.gemma import Gemma
from demask_shard.models.layers.backend import Backend
from demask_shard.models.loading.checkpoint import Checkpoint
from demask_shard.models.loading.draft_adapter import read_draft_adapter
from demask_shard.models.loading.sources import RandomSource, SafetensorsSource, WeightSource
from demask_shard.models.loading.weights import bytes_held, load_weights
from demask_shard.models.model import Model
from demask_shard.models.transformer import Transformer
from demask_shard.parallel.group import Group
from demask_shard.parallel.split import Split

log = logging.getLogger(__name__)

FP8_EXPERTS = " with fp8 experts"  # Changing this would change fingerprints.


class LoadedModel(NamedTuple):
    model: Model
    digest: str  # It tells checkpoints of one shape apart, and a quantized one from its original.
    weight_bytes: int


def load_model(
    checkpoint: Checkpoint,
    mask_id: int | None,
    options: EngineOptions,
    rank: int = 0,
    rendezvous: str = "",
) -> LoadedModel:
    """All ranks of a shard must call this together."""
    config = checkpoint.config
    if options.context_length and options.context_length > config.max_positions:
        raise StartupError(
            f"--context-length {options.context_length} exceeds "
            f"the model's {config.max_positions} positions"
        )
    backend = _choose_backend(checkpoint, options, rank)

    with explaining_out_of_memory(checkpoint):
        # The model comes first, so that one that does not fit is refused before any download.
        layers = checkpoint.family.describe_layers(config)
        kind: type[Model] = Gemma if config.gemma else Transformer
        model = kind(config, layers, mask_id, backend)
        backend.group.connect(rendezvous, backend.device)
        precision = str(backend.dtype).removeprefix("torch.")
        if options.quantization == "fp8":
            precision += FP8_EXPERTS
        log.info(
            "loading %s (%s) on %s in %s",
            checkpoint.name,
            checkpoint.family.name,
            backend.device.type,
            precision,
        )
        source: WeightSource
        if options.load_format == "random":
            source = RandomSource(checkpoint, mask_id, backend.device)
            rounds_experts = backend.expert_format is WeightFormat.FP8_ROWS
        else:
            source = SafetensorsSource(checkpoint)
            inexact_expert = source.expert_without_row_scales()
            rounds_experts = options.quantization == "fp8" and inexact_expert is not None
            if checkpoint.is_fp8 and config.moe and not rounds_experts:
                expert_format = _exact_expert_format(inexact_expert, backend.device)
                backend = replace(backend, expert_format=expert_format)
        # The files may hold a head, or experts of a format, that config.json did not announce.
        if checkpoint.config != config or backend.expert_format != model.backend.expert_format:
            del model  # Two may not fit.
            model = kind(checkpoint.config, layers, mask_id, backend)
        copies = model.weight_copies(source.layout)
        digest = load_weights(copies, source, backend.group)
        if isinstance(source, SafetensorsSource):
            _load_draft_adapter(model, checkpoint, source)

    weight_bytes = bytes_held(copies)
    log.info("weights: %.2f GiB%s", weight_bytes / 2**30, " per rank" if options.tp > 1 else "")
    if rounds_experts:
        digest += FP8_EXPERTS
    if rounds_experts and options.tp > options.ep:
        # A rank scales its own part of a row, so the rounded weights depend on the cut.
        digest += f" cut in {options.tp // options.ep}"
    return LoadedModel(model, digest, weight_bytes)


def _exact_expert_format(inexact_expert: str | None, device: torch.device) -> WeightFormat:
    """The smallest format that holds an FP8 checkpoint's experts without rounding them again.

    All experts share one format, so one tensor that does not fit in 8 bits decides for all.
    """
    if not _runs_fp8(device):
        log.info("the experts are expanded: 8-bit ones need compute capability 8.9 or more")
        return WeightFormat.PLAIN
    if inexact_expert:
        log.info(
            "the experts are expanded, because %s is not FP8 with one scale for a whole row; "
            "--quantization fp8 would round them to 8 bits",
            inexact_expert,
        )
        return WeightFormat.PLAIN
    log.info("the experts stay in 8 bits, as they are stored")
    return WeightFormat.FP8_ROWS


def _load_draft_adapter(model: Model, checkpoint: Checkpoint, source: SafetensorsSource) -> None:
    additions = read_draft_adapter(checkpoint, source.layout)
    if additions:
        log.info("loaded the draft adapter in %s", checkpoint.family.draft_adapter_folder)
        for attention, addition in zip(model.attentions, additions, strict=True):
            attention.adapt_output(addition)


@contextmanager
def explaining_out_of_memory(checkpoint: Checkpoint) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise StartupError(
            f"{checkpoint.name} does not fit in the GPU's free memory: free some, raise --tp, "
            "or lower --step-tokens, --kv-tokens or --gpu-memory-fraction"
        ) from None


def _choose_backend(checkpoint: Checkpoint, options: EngineOptions, rank: int) -> Backend:
    split = Split(rank, ranks=options.tp, expert_groups=options.ep)
    device = _choose_device(options, rank)
    if options.dtype != "auto":
        dtype = getattr(torch, options.dtype)
    else:
        dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    expert_format = WeightFormat.PLAIN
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
        group=Group(rank, size=options.tp),
        expert_format=expert_format,
    )


def _choose_device(options: EngineOptions, rank: int) -> torch.device:
    gpus = count_gpus_for(options.device)
    if not gpus:
        return torch.device("cpu")
    if options.tp > gpus and not options.ranks_share_gpu:
        raise StartupError(
            f"--tp {options.tp} needs as many GPUs, but PyTorch sees {gpus}", flags=["--tp"]
        )
    return open_gpu(0 if options.ranks_share_gpu else rank)


def _may_keep_fp8_experts(checkpoint: Checkpoint, device: torch.device) -> bool:
    scheme = checkpoint.fp8_scheme
    return bool(checkpoint.config.moe and scheme and scheme.by_rows) and _runs_fp8(device)


def _runs_fp8(device: torch.device) -> bool:
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 9)


def _check_fp8(checkpoint: Checkpoint, device: torch.device) -> None:
    if not checkpoint.config.moe:
        raise StartupError(f"--quantization fp8 applies to experts, and {checkpoint.name} has none")
    if not _runs_fp8(device):
        raise StartupError(
            "--quantization fp8 needs compute capability 8.9 or more, "
            f"which {torch.cuda.get_device_name(device)} lacks"
        )
