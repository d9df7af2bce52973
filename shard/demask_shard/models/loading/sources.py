"""Where the values of weights come from: safetensors files, or a seeded random recipe."""

import hashlib
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from demask_common.errors import StartupError
from demask_shard.models.loading.checkpoint import Checkpoint
from demask_shard.models.loading.layout import Layout, MoeLayout, Stored


class WeightSource(Protocol):
    layout: Layout

    def read(self, stored: Stored) -> Tensor: ...


def digest(source: WeightSource) -> str:
    """Hashes a few rows from all over the model.

    Fine-tuning changes them, and no layout, split or dtype does.
    """
    samples = [source.layout.embedding, source.layout.head]
    for layer in source.layout.layers:
        ffn = layer.mlp.experts[0] if isinstance(layer.mlp, MoeLayout) else layer.mlp
        samples += [layer.attention.query, layer.attention.value, ffn.down]
    hasher = hashlib.sha256()
    for stored in samples:
        hasher.update(source.read(stored[:4]).float().cpu().numpy().tobytes())
    return hasher.hexdigest()


class SafetensorsSource:
    """A checkpoint's files. Every name and shape is checked before any value is read."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        files = [_open(path) for path in checkpoint.weight_files()]
        self._tensors = {}
        for file in files:
            names = file.keys()
            self._tensors.update({name: file.get_slice(name) for name in names})
        self.layout = checkpoint.family.layout(checkpoint.config, self._tensors)
        check_names(self.layout, self._tensors)
        for name, expected in self.layout.shapes().items():
            shape = self._tensors[name].get_shape()
            dtype = self._tensors[name].get_dtype()
            if tuple(shape) != expected:
                raise StartupError(
                    f"tensor {name} has shape {shape}, but config.json implies {list(expected)}"
                )
            if dtype not in ("BF16", "F16", "F32", "F64"):
                raise StartupError(
                    f"tensor {name} is stored as {dtype}; quantized checkpoints are not supported"
                )

    def read(self, stored: Stored) -> Tensor:
        tensor: Tensor = self._tensors[stored.name][stored.slices]
        return tensor


def _open(path: Path) -> safe_open:
    try:
        return safe_open(path, framework="pt")
    except (SafetensorError, OSError) as error:
        raise StartupError(f"the weights file {path} is truncated or damaged: {error}") from None


def check_names(layout: Layout, names: Collection[str]) -> None:
    """A tensor that we would not read means that the model computes something that we do not."""
    expected = layout.shapes().keys()
    if missing := sorted(expected - set(names)):
        raise StartupError(f"the checkpoint lacks {len(missing)} tensor(s), such as {missing[0]}")
    # Some exports also save the rotary frequencies, and a copy of a tied head.
    unread = [
        name
        for name in set(names) - expected
        if not name.endswith(".inv_freq") and name != "lm_head.weight"
    ]
    if unread:
        raise StartupError(
            f"the checkpoint has {len(unread)} tensor(s) that are not supported, "
            f"such as {min(unread)}"
        )


class RandomSource:
    """Weights for benchmarks.

    They route about as widely as a trained model does (docs/performance.md).
    """

    def __init__(self, checkpoint: Checkpoint, mask_id: int | None, device: torch.device) -> None:
        self.layout = checkpoint.family.layout(checkpoint.config, ())
        self._mask_id = mask_id
        self._generator = torch.Generator(device)
        mlps = [layer.mlp for layer in self.layout.layers]
        self._biases = {mlp.bias.name for mlp in mlps if isinstance(mlp, MoeLayout) and mlp.bias}

    def read(self, stored: Stored) -> Tensor:
        tensor = torch.empty(stored.full_shape, dtype=torch.bfloat16, device=self._generator.device)
        if tensor.ndim == 1:  # a bias or a norm
            return tensor.fill_(0 if stored.name in self._biases else 1)[stored.slices]
        # Seeded by name, so that any part of a tensor is the same whoever reads it.
        self._generator.manual_seed(zlib.crc32(stored.name.encode()))
        is_embedding = stored.name == self.layout.embedding.name
        tensor.normal_(0, 1 if is_embedding else 0.02, generator=self._generator)
        is_head = stored.name == self.layout.head.name
        if self._mask_id is not None and (is_embedding or is_head):
            tensor[self._mask_id] *= 0.02 if is_embedding else 0
        return tensor[stored.slices]
