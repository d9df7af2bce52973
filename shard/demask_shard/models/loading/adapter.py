"""A LoRA adapter as PEFT saves it, merged into a checkpoint's tensors while they are read."""

import math
import re
from collections.abc import Container
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from demask_common.errors import StartupError
from demask_shard.models.loading.checkpoint import Checkpoint
from demask_shard.models.loading.config_reader import ConfigReader
from demask_shard.models.loading.files import FLOATS, SavedTensor, WeightsFile, read_json

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
PREFIX = "base_model.model."
DOWN_MATRIX = re.compile(r"(.+)\.(lora_A\.weight|lora_embedding_A)")
AFTER_MODULE = re.compile(r"(\.base_layer)?\.weight$|\.lora_.*")
UNSUPPORTED = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "fan_in_fan_out", "layer_replication"),
    *("alora_invocation_tokens", "trainable_token_indices", "target_parameters", "arrow_config"),
)
# These ways to begin an adapter also change the base model, which PEFT repeats at each load.
CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


@dataclass(frozen=True, eq=False)
class MergedMatrix:
    """It stands in for a file that holds `base + up @ down` where `base` begins."""

    base: SavedTensor
    down: Tensor  # [rank, columns]
    up: Tensor  # [rows, rank]
    scale: float
    dtype: torch.dtype

    @property
    def path(self) -> Path:
        return self.base.file.path

    def as_saved(self) -> SavedTensor:
        spelling = next(name for name, dtype in FLOATS.items() if dtype == self.dtype)
        nbytes = math.prod(self.base.shape) * self.dtype.itemsize
        return self.base._replace(file=self, nbytes=nbytes, dtype=spelling)

    def read_into(self, buffer: Tensor, offset: int) -> None:
        saved = self.as_saved()
        merged = saved.as_rows(buffer)
        first = (offset - saved.offset) // saved.row_bytes
        end = first + len(merged)
        base = self.base.read(range(first, end)).double()
        # In float64, the order of the sum cannot make two machines round differently.
        merged.copy_(base.addmm(self.up[first:end].double(), self.down.double(), alpha=self.scale))


class LoraAdapter:
    def __init__(self, folder: str | Path) -> None:
        self._folder = Path(folder).expanduser()
        if not self._folder.is_dir():
            raise StartupError(f"there is no adapter folder {folder}", flags=["--adapter"])
        for name in (CONFIG_FILE, WEIGHTS_FILE):
            if not (self._folder / name).is_file():
                raise StartupError(
                    f"the adapter's folder {folder} has no {name}; PEFT's save_pretrained() "
                    "writes one",
                    flags=["--adapter"],
                )
        self._config = ConfigReader(read_json(self._folder / CONFIG_FILE), CONFIG_FILE)
        self._config.expect("peft_type", "LORA")
        self._config.refuse(*UNSUPPORTED)
        beginning = str(self._config.raw("init_lora_weights"))
        if beginning.startswith(CHANGES_THE_BASE):
            raise self._config.error(
                "init_lora_weights",
                f"= {beginning} changes the base model too; save the adapter as a plain LoRA, "
                "with PEFT's path_initial_model_for_weight_conversion",
            )
        saved = WeightsFile(self._folder / WEIGHTS_FILE).tensors
        self._tensors = {name.removeprefix(PREFIX): tensor for name, tensor in saved.items()}
        if not saved:
            raise StartupError(f"{self._folder / WEIGHTS_FILE} holds no tensor")

    def merged_into(
        self, base: dict[str, SavedTensor], checkpoint: Checkpoint, dtype: torch.dtype
    ) -> dict[str, SavedTensor]:
        """The checkpoint's tensors, with the adapted ones in the dtype that the model runs in."""
        tensors = dict(base)
        # PEFT saves the modules that were trained whole under their own names.
        unread = dict(self._tensors)
        for name in [name for name in unread if "lora_" not in name]:
            tensors[name.replace(".base_layer.", ".")] = unread.pop(name)

        changed = {f"{AFTER_MODULE.sub('', name)}.weight" for name in self._tensors}
        _check_tied_head(checkpoint, tensors, changed)

        for match in filter(None, map(DOWN_MATRIX.fullmatch, list(unread))):
            module, suffix = match.groups()
            down = self._take_matrix(unread, match[0])
            up = self._take_matrix(unread, f"{module}.{suffix.replace('_A', '_B')}")
            if suffix == "lora_embedding_A":
                down, up = up.T, down.T
            name = f"{module}.weight"
            _check_fit(name, tensors.get(name), down, up)
            scale = self._scale_of(module, rank=len(down))
            tensors[name] = MergedMatrix(tensors[name], down, up, scale, dtype).as_saved()
        if unread:
            raise StartupError(f"the adapter's tensor {min(unread)} is not supported")
        return tensors

    def _take_matrix(self, unread: dict[str, SavedTensor], name: str) -> Tensor:
        saved = unread.pop(name, None)
        if saved is None or len(saved.shape) != 2 or saved.dtype not in FLOATS or not saved.nbytes:
            raise StartupError(f"the adapter needs {name}, as a matrix of floats")
        return saved.read(range(saved.shape[0]))

    def _scale_of(self, module: str, rank: int) -> float:
        alpha = self._config.get("lora_alpha", float)
        if "alpha_pattern" in self._config:
            patterns = self._config.section("alpha_pattern")
            try:
                matching = [key for key in patterns if re.fullmatch(rf"(.*\.)?({key})", module)]
            except re.error as error:
                raise self._config.error("alpha_pattern", f"has a bad pattern: {error}") from None
            if matching:
                alpha = patterns.get(matching[0], float)
        return alpha / (math.sqrt(rank) if self._config.get("use_rslora", bool, False) else rank)


def _check_fit(name: str, base: SavedTensor | None, down: Tensor, up: Tensor) -> None:
    if base is None:
        raise StartupError(
            f"the adapter changes {name}, which the checkpoint lacks; is it for another model?"
        )
    if base.dtype not in FLOATS:
        raise StartupError(
            f"the adapter changes {name}, which is stored as {base.dtype}; "
            "merge it into a checkpoint that is not quantized"
        )
    if up.shape[1] != len(down) or (len(up), down.shape[1]) != base.shape:
        raise StartupError(
            f"the adapter's matrices for {name} have the shapes {list(up.shape)} and "
            f"{list(down.shape)}, whose product is not {list(base.shape)}"
        )


def _check_tied_head(
    checkpoint: Checkpoint, tensors: dict[str, SavedTensor], changed: Container[str]
) -> None:
    """In training, PEFT changes one of a tied pair alone. Merging would change both."""
    if not checkpoint.config.tied_head:
        return
    layout = checkpoint.family.layout(replace(checkpoint.config, tied_head=False), tensors)
    pair = (layout.embedding.name, layout.head.name)
    is_stored_once = not all(name in tensors for name in pair)
    for name in pair:
        if name in changed and is_stored_once:
            raise StartupError(
                f"the adapter changes {name}, and this model ties its head to its embedding"
            )
