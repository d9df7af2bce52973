"""From options to this rank's share of a model, with its weights loaded."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import torch

from demask_common.errors import StartupError
from demask_shard.engine.backend_choice import choose_backend, runs_fp8, wide_expert_format
from demask_shard.engine.options import EngineOptions
from demask_shard.kernels.weights import WeightFormat
from demask_shard.models.gemma import Gemma
from demask_shard.models.layers.backend import Backend
from demask_shard.models.loading.adapter import LoraAdapter
from demask_shard.models.loading.checkpoint import Checkpoint
from demask_shard.models.loading.draft_adapter import read_draft_adapter
from demask_shard.models.loading.layout import Layout
from demask_shard.models.loading.sources import (
    RandomSource,
    SafetensorsSource,
    WeightSource,
    tensors_of,
)
from demask_shard.models.loading.weights import bytes_held, load_weights
from demask_shard.models.model import Model
from demask_shard.models.transformer import Transformer
from demask_shard.parallel.group import ALONE, Group
from demask_shard.parallel.store import Store

log = logging.getLogger(__name__)

FP8_EXPERTS = " with fp8 experts"  # Changing this would change fingerprints.


class LoadedModel(NamedTuple):
    model: Model
    digest: str  # It tells checkpoints of one shape apart, and a quantized one from its original.
    weight_bytes: int
    layout: Layout
    rounding: str  # how loading changed the weights, in the words with which `digest` ends
    has_row_scales: bool  # whether the files hold every expert in FP8, with one scale for a row


def load_model(
    checkpoint: Checkpoint,
    mask_id: int | None,
    options: EngineOptions,
    group: Group = ALONE,
    rendezvous: str | Store = "",
) -> LoadedModel:
    """All ranks of a shard must call this together."""
    config = checkpoint.config
    if options.context_length and options.context_length > config.max_positions:
        raise StartupError(
            f"--context-length {options.context_length} exceeds "
            f"the model's {config.max_positions} positions"
        )
    backend = choose_backend(checkpoint, options, group)
    adapter = _open_adapter(options)

    with explaining_out_of_memory(checkpoint):
        # The model comes first, so that one that does not fit is refused before any download.
        model = empty_model(checkpoint, mask_id, backend)
        group.connect(rendezvous, backend.device)
        described = repr((config, checkpoint.fp8_scheme, mask_id, backend.dtype))
        group.require_same(described, "config.json, mask id or dtype", backend.device)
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
        has_row_scales = False
        if options.load_format == "random":
            source = RandomSource(checkpoint, mask_id, backend.device)
            rounds_experts = backend.expert_format is WeightFormat.FP8_ROWS
        else:
            source = SafetensorsSource(checkpoint, tensors_of(checkpoint, adapter, backend.dtype))
            inexact_expert = source.expert_without_row_scales()
            has_row_scales = bool(config.moe) and inexact_expert is None
            rounds_experts = options.quantization == "fp8" and inexact_expert is not None
            if checkpoint.is_fp8 and config.moe and not rounds_experts:
                expert_format = wide_expert_format(options)
                if _keeps_fp8_experts(inexact_expert, backend.device):
                    expert_format = WeightFormat.FP8_ROWS
                    if options.pack_weights:
                        log.warning("--pack-weights has no effect on experts in 8 bits")
                backend = replace(backend, expert_format=expert_format)
        # The files may hold a head, or experts of a format, that config.json did not announce.
        if checkpoint.config != config or backend.expert_format != model.backend.expert_format:
            del model  # Two may not fit.
            model = empty_model(checkpoint, mask_id, backend)
        digest = fill(model, source)
        if isinstance(source, SafetensorsSource):
            load_draft_adapter(model, checkpoint, source.layout)

    weight_bytes = bytes_held(model.weight_copies(source.layout))
    log.info("weights: %.2f GiB%s", weight_bytes / 2**30, " per rank" if options.tp > 1 else "")
    rounding = FP8_EXPERTS if rounds_experts else ""
    if rounds_experts and options.tp > options.ep:
        # A rank scales its own part of a row, so the rounded weights depend on the cut.
        rounding += f" cut in {options.tp // options.ep}"
    return LoadedModel(
        model,
        digest=digest + rounding,
        weight_bytes=weight_bytes,
        layout=source.layout,
        rounding=rounding,
        has_row_scales=has_row_scales,
    )


def open_checkpoint(options: EngineOptions) -> Checkpoint:
    return Checkpoint(options.model, options.revision, is_adapted=bool(options.adapter))


def empty_model(checkpoint: Checkpoint, mask_id: int | None, backend: Backend) -> Model:
    config = checkpoint.config
    kind: type[Model] = Gemma if config.gemma else Transformer
    return kind(config, checkpoint.family.describe_layers(config), mask_id, backend)


def _open_adapter(options: EngineOptions) -> LoraAdapter | None:
    if not options.adapter:
        return None
    if options.load_format == "random":
        raise StartupError("--adapter cannot go with --load-format random", flags=["--adapter"])
    log.info("merging the adapter in %s", options.adapter)
    return LoraAdapter(options.adapter)


def fill(model: Model, source: WeightSource, hashes: bool = True) -> str:
    """Loads the weights, and returns their digest if it `hashes`."""
    backend = model.backend
    digest = load_weights(model.weight_copies(source.layout), source, backend.group, hashes)
    if backend.expert_format is not WeightFormat.PACKED:
        return digest

    replaced = sum(layer.replace_badly_packed() for layer in model.expert_layers)
    # The ranks read together, so if one must read again, all do.
    replaced_anywhere = int(backend.group.all_reduce(torch.tensor(replaced, device=backend.device)))
    if replaced_anywhere:
        log.info("packing would change %d matrices too much; reading again", replaced_anywhere)
        load_weights(model.weight_copies(source.layout), source, backend.group, hashes=False)
    formats = [each.format for layer in model.expert_layers for each in (layer.gate_up, layer.down)]
    packed = formats.count(WeightFormat.PACKED)
    log.info("%d of the experts' %d matrices are packed in 12 bits", packed, len(formats))
    return digest


def _keeps_fp8_experts(inexact_expert: str | None, device: torch.device) -> bool:
    """Whether 8 bits hold an FP8 checkpoint's experts without rounding them again.

    All experts share one format, so one tensor that does not fit in 8 bits decides for all.
    """
    if not runs_fp8(device):
        log.info("the experts are expanded: 8-bit ones need compute capability 8.9 or more")
        return False
    if inexact_expert:
        log.info(
            "the experts are expanded, because %s is not FP8 with one scale for a whole row; "
            "--quantization fp8 would round them to 8 bits",
            inexact_expert,
        )
        return False
    log.info("the experts stay in 8 bits, as they are stored")
    return True


def load_draft_adapter(model: Model, checkpoint: Checkpoint, layout: Layout) -> None:
    additions = read_draft_adapter(checkpoint, layout)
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
