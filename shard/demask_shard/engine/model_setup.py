"""From options to this rank's share of a model, with its weights loaded."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from demask_common.errors import StartupError
from demask_shard.engine.backend_choice import choose_backend, fit_to_files
from demask_shard.engine.filling import bytes_of_packed_copies, fill
from demask_shard.engine.options import EngineOptions
from demask_shard.kernels.weights import WeightFormat
from demask_shard.models.gemma import Gemma
from demask_shard.models.layers.backend import Backend
from demask_shard.models.loading.adapter import LoraAdapter
from demask_shard.models.loading.checkpoint import Checkpoint
from demask_shard.models.loading.draft_adapter import read_draft_adapter
from demask_shard.models.loading.layout import Layout
from demask_shard.models.loading.parts import Part, parts_of
from demask_shard.models.loading.sources import (
    RandomSource,
    SafetensorsSource,
    WeightSource,
    tensors_of,
)
from demask_shard.models.loading.weights import bytes_held
from demask_shard.models.model import Model
from demask_shard.models.transformer import Transformer
from demask_shard.parallel.group import ALONE, Group
from demask_shard.parallel.store import Store

log = logging.getLogger(__name__)

FP8_LAYERS = " with fp8 layers"  # Changing this would change fingerprints.


class LoadedModel(NamedTuple):
    model: Model
    digest: str  # It tells checkpoints of one shape apart, and a quantized one from its original.
    weight_bytes: int
    layout: Layout
    rounding: str  # how loading changed the weights, in the words with which `digest` ends
    row_scaled: frozenset[Part]  # what the files hold in FP8, with one scale for a whole row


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
            precision += FP8_LAYERS
        log.info(
            "loading %s (%s) on %s in %s",
            checkpoint.name,
            checkpoint.family.name,
            backend.device.type,
            precision,
        )
        source: WeightSource
        row_scaled: frozenset[Part] = frozenset()
        if options.load_format == "random":
            source = RandomSource(checkpoint, mask_id, backend.device)
        else:
            source = SafetensorsSource(checkpoint, tensors_of(checkpoint, adapter, backend.dtype))
            row_scaled = source.parts_with_row_scales()
            if checkpoint.is_fp8 and options.quantization != "fp8":
                backend = fit_to_files(backend, source)
        # The files may hold a head, or matrices of a format, that config.json did not announce.
        if checkpoint.config != config or _fp8_parts(backend, source.layout) != _fp8_parts(
            model.backend, source.layout
        ):
            del model  # Two may not fit.
            model = empty_model(checkpoint, mask_id, backend)
        digest = fill(model, source)
        if isinstance(source, SafetensorsSource):
            load_draft_adapter(model, checkpoint, source.layout)

    weight_bytes = bytes_held(model.weight_copies(source.layout)) + bytes_of_packed_copies(model)
    log.info("weights: %.4g GiB%s", weight_bytes / 2**30, " per rank" if options.tp > 1 else "")
    rounded_parts = _fp8_parts(backend, source.layout) - row_scaled
    rounding = _describe_rounding(options) if rounded_parts else ""
    return LoadedModel(
        model,
        digest=digest + rounding,
        weight_bytes=weight_bytes,
        layout=source.layout,
        rounding=rounding,
        row_scaled=row_scaled,
    )


def open_checkpoint(options: EngineOptions) -> Checkpoint:
    return Checkpoint(options.model, options.revision, is_adapted=bool(options.adapter))


def empty_model(checkpoint: Checkpoint, mask_id: int | None, backend: Backend) -> Model:
    config = checkpoint.config
    kind: type[Model] = Gemma if config.gemma else Transformer
    return kind(config, checkpoint.family.describe_layers(config), mask_id, backend)


def _fp8_parts(backend: Backend, layout: Layout) -> set[Part]:
    formats = {Part.EXPERTS: backend.expert_format, Part.DENSE_LAYERS: backend.dense_format}
    return {part for part in parts_of(layout) if formats[part] is WeightFormat.FP8_ROWS}


def _describe_rounding(options: EngineOptions) -> str:
    if options.tp == 1:
        return FP8_LAYERS
    # A rank scales its own part of a row, so the rounded weights depend on the cuts.
    return f"{FP8_LAYERS} cut by {options.tp}, {options.ep} and {options.dp_attention}"


def _open_adapter(options: EngineOptions) -> LoraAdapter | None:
    if not options.adapter:
        return None
    if options.load_format == "random":
        raise StartupError("--adapter cannot go with --load-format random", flags=["--adapter"])
    log.info("merging the adapter in %s", options.adapter)
    return LoraAdapter(options.adapter)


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
