"""Where the values of weights come from: safetensors files, or a seeded random recipe."""

import logging
import re
import zlib
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

import torch
from torch import Tensor

from demask_common.errors import StartupError
from demask_shard.models.loading.adapter import LoraAdapter
from demask_shard.models.loading.checkpoint import INDEX, MERGE_ADVICE, Checkpoint
from demask_shard.models.loading.chunks import Chunk, chunks_of
from demask_shard.models.loading.files import E4M3, FLOATS, SavedTensor, WeightsFile
from demask_shard.models.loading.layout import Layout, Stored
from demask_shard.models.loading.parts import Part, matrices_of, parts_of
from demask_shard.models.loading.quantization import MODELOPT_FILE, Fp8Scheme
from demask_shard.models.loading.read_ahead import read_chunks
from demask_shard.models.loading.scales import ACTIVATION_SCALE, SCALE_SUFFIXES, Scales, find_scales

log = logging.getLogger(__name__)

# What DistributedDataParallel, torch.compile, FSDP and activation checkpointing add to the names
# of a model, or of each layer, that is saved while they wrap it.
WRAPPERS = re.compile(
    r"(?<![^.])(module|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\."
)
COMPARED_ROWS = 4096  # at a time, which bounds the memory that comparing two tables takes


class SafetensorsSource:
    """A checkpoint's files. Every name and shape is checked before any weight is loaded.

    It corrects `checkpoint.config` if that ties the head and the files hold one of its own.
    `saved` takes the place of the tensors in the checkpoint's own files.
    """

    def __init__(self, checkpoint: Checkpoint, saved: dict[str, SavedTensor] | None = None) -> None:
        if saved is None:
            saved = _saved_tensors(checkpoint)
        self._tensors = _without_wrappers(saved)
        if checkpoint.config.tied_head:
            self._settle_tied_head(checkpoint)
        self.layout = checkpoint.family.layout(checkpoint.config, self._tensors)
        # Some exports add a copy of the head under transformers' usual name.
        if self.layout.head.name != "lm_head.weight":
            self._drop_if_copy("lm_head.weight", original=self.layout.head.name)
        # Whether it reads a tensor that the files hold under another name.
        self.renames_tensors = not self._tensors.keys() <= saved.keys()
        self._check_tensors(checkpoint.is_fp8)
        self._scales: dict[str, Scales] = {}  # by the name of the FP8 tensor
        if checkpoint.fp8_scheme:
            self._take_scales(checkpoint.fp8_scheme)
        check_names(self.layout, self._tensors)
        if checkpoint.is_fp8 and not self._scales:
            raise StartupError(
                f"the config of {checkpoint.name} declares FP8 weights, but no weight is stored "
                f"as FP8; if they were expanded, remove quantization_config and {MODELOPT_FILE}"
            )

    def chunks(self) -> list[Chunk]:
        """Every value of the model, labelled by its place in the layout and not by any name."""
        chunks = []
        for number, weight in enumerate(self.layout.weights()):
            saved = self._tensors[weight.name]
            chunks += chunks_of(weight, saved, f"weight {number}", self._scales.get(weight.name))
        return chunks

    def without_row_scales(self, part: Part) -> str | None:
        """Names a tensor of that part that `WeightFormat.FP8_ROWS` cannot hold exactly, if any."""
        for weight in matrices_of(part, self.layout):
            scales = self._scales.get(weight.name)
            if scales is None or scales.tile_columns is not None:
                return weight.name
        return None

    def parts_with_row_scales(self) -> frozenset[Part]:
        parts = parts_of(self.layout)
        return frozenset(part for part in parts if self.without_row_scales(part) is None)

    def _check_tensors(self, is_fp8: bool) -> None:
        """Checks types and shapes. A missing tensor is left to `check_names`."""
        for name, expected in self.layout.shapes().items():
            saved = self._tensors.get(name)
            if saved is None:
                continue
            if saved.dtype == E4M3 and not is_fp8:
                raise StartupError(
                    f"tensor {name} is stored as {E4M3}, but the checkpoint has neither a "
                    f"quantization_config in config.json nor {MODELOPT_FILE}"
                )
            if saved.dtype != E4M3 and saved.dtype not in FLOATS:
                raise StartupError(
                    f"tensor {name} is stored as {saved.dtype}; "
                    f"the only quantized type that is supported is {E4M3}"
                )
            if saved.shape != expected:
                raise StartupError(
                    f"tensor {name} has shape {list(saved.shape)}, "
                    f"but config.json implies {list(expected)}"
                )

    def _take_scales(self, scheme: Fp8Scheme) -> None:
        """Removes the scales that are accounted for, so that `check_names` refuses any others."""
        for name in self.layout.shapes():
            if name in self._tensors and self._tensors[name].dtype == E4M3:
                scales = find_scales(name, self._tensors, scheme)
                self._scales[name] = scales
                del self._tensors[scales.name]

        unused = [name for name in self._tensors if ACTIVATION_SCALE.search(name)]
        for name in unused:
            del self._tensors[name]
        if unused:
            log.info(
                "%d scale(s) of activations or of the KV cache, such as %s, are not used: "
                "both keep the model's dtype",
                len(unused),
                min(unused),
            )

    def _settle_tied_head(self, checkpoint: Checkpoint) -> None:
        """Trainers may untie the head, and leave the config as it was."""
        untied = replace(checkpoint.config, tied_head=False)
        layout = checkpoint.family.layout(untied, self._tensors)
        head, embedding = layout.head.name, layout.embedding.name
        if head in self._tensors and embedding not in self._tensors:
            # A tied pair may be saved under either of its names.
            self._tensors[embedding] = self._tensors.pop(head)
            for suffix in SCALE_SUFFIXES:
                if head + suffix in self._tensors:
                    self._tensors[embedding + suffix] = self._tensors.pop(head + suffix)
        self._drop_if_copy(head, original=embedding)
        if head in self._tensors:
            log.warning(
                "config.json ties the head to the embedding, but the stored %s differs from it. "
                "The stored head is used; untie it in config.json to silence this warning",
                head,
            )
            checkpoint.config = untied

    def _drop_if_copy(self, name: str, original: str) -> None:
        if name not in self._tensors or original not in self._tensors:
            return
        first, second = self._tensors[name], self._tensors[original]
        if len(first.shape) != 2 or first.shape != second.shape:
            return
        if first.dtype not in FLOATS or second.dtype not in FLOATS:
            return
        all_rows = range(first.shape[0])
        for start in all_rows[::COMPARED_ROWS]:
            rows = all_rows[start : start + COMPARED_ROWS]
            if not torch.equal(first.read(rows).float(), second.read(rows).float()):
                return
        del self._tensors[name]


def tensors_of(
    checkpoint: Checkpoint, adapter: LoraAdapter | None, dtype: torch.dtype
) -> dict[str, SavedTensor]:
    """The checkpoint's tensors, with any adapter merged in for a model of that dtype."""
    saved = _saved_tensors(checkpoint)
    return adapter.merged_into(_without_wrappers(saved), checkpoint, dtype) if adapter else saved


def _without_wrappers(saved: dict[str, SavedTensor]) -> dict[str, SavedTensor]:
    tensors = {}
    for saved_name, tensor in saved.items():
        name = WRAPPERS.sub("", saved_name)
        if name in tensors:
            raise StartupError(f"the checkpoint holds {name} twice, under different prefixes")
        tensors[name] = tensor
    return tensors


def _saved_tensors(checkpoint: Checkpoint) -> dict[str, SavedTensor]:
    """Where several files hold a tensor, as after a patch, the index tells which one counts."""
    copies = stored_copies(checkpoint)
    weight_map = checkpoint.weight_map() if checkpoint.uses_index() else {}
    tensors = {}
    for name, candidates in copies.items():
        if len(candidates) > 1:
            indexed_path = checkpoint.folder / weight_map.get(name, "")
            candidates = [saved for saved in candidates if saved.file.path == indexed_path]
        if not candidates:
            raise StartupError(f"several files hold {name}, and {INDEX} names none of them for it")
        tensors[name] = candidates[0]
    return tensors


def stored_copies(checkpoint: Checkpoint) -> dict[str, list[SavedTensor]]:
    """Each tensor, once for every file that holds it."""
    copies = defaultdict(list)
    for path in checkpoint.weight_files():
        for name, saved in WeightsFile(path).tensors.items():
            copies[name].append(saved)
    return copies


def check_names(layout: Layout, names: Collection[str]) -> None:
    """A tensor that we would not read means that the model computes something that we do not."""
    if adapted := [name for name in names if ".lora_" in name]:
        raise StartupError(
            f"the checkpoint holds an adapter's tensors, such as {min(adapted)}, "
            f"and an adapter is not applied: {MERGE_ADVICE}"
        )
    expected = layout.shapes().keys()
    if missing := sorted(expected - set(names)):
        raise StartupError(f"the checkpoint lacks {len(missing)} tensor(s), such as {missing[0]}")
    # Some exports also save the rotary frequencies.
    unread = [name for name in set(names) - expected if not name.endswith(".inv_freq")]
    unread = [name for name in unread if not name.startswith(layout.skipped)]
    if unread:
        raise StartupError(
            f"the checkpoint has {len(unread)} tensor(s) that are not supported, "
            f"such as {min(unread)}"
        )


class RandomSource:
    """Weights for benchmarks. docs/performance.md gives the recipe, and how widely they route."""

    def __init__(self, checkpoint: Checkpoint, mask_id: int | None, device: torch.device) -> None:
        self.layout = checkpoint.family.layout(checkpoint.config, ())
        self._mask_id = mask_id
        self._generator = torch.Generator(device)
        # The number must rise whenever `read` changes. Each type of device draws other values.
        self.recipe = f"random recipe 1, mask id {mask_id}, on {device.type}"

    def read(self, stored: Stored) -> Tensor:
        tensor = torch.empty(stored.full_shape, dtype=torch.bfloat16, device=self._generator.device)
        if tensor.ndim == 1:  # a bias or a norm
            return tensor.fill_(0 if stored.name.endswith("bias") else 1)[stored.slices]
        # Seeded by name, so that any part of a tensor is the same whoever reads it.
        self._generator.manual_seed(zlib.crc32(stored.name.encode()))
        is_embedding = stored.name == self.layout.embedding.name
        tensor.normal_(0, 1 if is_embedding else 0.02, generator=self._generator)
        is_head = stored.name == self.layout.head.name
        if self._mask_id is not None and (is_embedding or is_head):
            tensor[self._mask_id] *= 0.02 if is_embedding else 0
        return tensor[stored.slices]


WeightSource = SafetensorsSource | RandomSource


def digest_as_stored(checkpoint: Checkpoint) -> str:
    """For a checkpoint whose layout is unknown: every tensor's name, type, shape and bytes."""
    chunks = []
    for name, saved in _saved_tensors(checkpoint).items():
        as_bytes = saved._replace(dtype="U8", shape=(saved.nbytes, 1))
        if saved.nbytes:
            label = f"{name} {saved.dtype} {saved.shape}"
            chunks += chunks_of(Stored.whole(name, *as_bytes.shape), as_bytes, label)
    return read_chunks(chunks)
