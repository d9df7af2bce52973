"""A checkpoint's files, from a folder or the Hugging Face hub.

Code inside a checkpoint is never fetched or run.
"""

import logging
import re
from contextlib import suppress
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from demask_common.errors import StartupError
from demask_common.settings import MAX_BLOCK_LENGTH
from demask_shard.models.families import FAMILIES, find_family
from demask_shard.models.loading import files, hub
from demask_shard.models.loading.config_reader import ConfigReader
from demask_shard.models.loading.quantization import MODELOPT_FILE, Fp8Scheme, read_fp8_scheme
from demask_shard.models.loading.rotary_scaling import read_rotary_scaling

log = logging.getLogger(__name__)

DEMO_MODEL = Path(__file__).parents[2] / "demo_model"
INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
SMALL_FILES = [
    "config.json", "generation_config.json", MODELOPT_FILE, INDEX, "tokenizer.json",
    "tokenizer_config.json", "tokenizer.model", "special_tokens_map.json", "added_tokens.json",
    "vocab.json", "merges.txt", "chat_template.jinja",
]  # fmt: skip
ADAPTER_FILES = ["adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"]
MERGE_ADVICE = (
    "merge it with PEFT's merge_and_unload(), or give its folder apart from the base model, "
    "as --adapter or as an update's adapter"
)


class Checkpoint:
    """A recognised model.

    Only small files are read at first, so an unsupported one is refused before any download.
    `revision` applies to a hub id. `is_adapted` tells that the operator has chosen an adapter.
    """

    def __init__(
        self, model: str | None, revision: str | None = None, is_adapted: bool = False
    ) -> None:
        self.commit: str | None = None  # on the hub
        self.fp8_scheme: Fp8Scheme | None = None
        if model is None:
            self.name = "demask-demo"
            self.folder = DEMO_MODEL
        elif (folder := Path(model).expanduser()).is_dir():
            self.name = _name_of(folder)
            self.folder = folder
        elif folder.exists():
            raise StartupError(
                f"{model} is a file; --model takes the checkpoint's folder or a hub id"
            )
        elif hub.is_hub_id(model):
            self.name = model
            self.folder = hub.download(model, revision, SMALL_FILES)
            self.commit = self.folder.name
            # It only leads to a message, so an offline start goes on without it.
            with suppress(StartupError):
                hub.download(model, self.commit, ["adapter_config.json"])
        else:
            raise StartupError(
                f"there is no folder {model}, and it is not a hub id of the form owner/name"
            )

        self._adapter_file = next(filter(self.has, ADAPTER_FILES), None)
        if not self.has("config.json"):
            self._explain_missing("config.json")
            raise StartupError(f"{model} has no config.json")
        reader = ConfigReader(self.read_json("config.json"))
        self._recognize(reader)
        # The block length that it was trained with, if its config or its name tells.
        self.block_length = self._find_block_length(reader)
        if self._adapter_file and not is_adapted:
            log.warning(
                "%s holds an adapter (%s), which is not applied: %s",
                self.name,
                self._adapter_file,
                MERGE_ADVICE,
            )

    def __getstate__(self) -> dict[str, Any]:
        """A family holds functions that cannot be pickled, so it travels by its name."""
        return vars(self) | {"family": self.family.name}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.family = next(family for family in FAMILIES if family.name == state["family"])

    def with_files_in(self, folder: Path) -> "Checkpoint":
        """This model's config over the files of another folder."""
        other = copy(self)
        other.name = str(folder)
        other.folder = folder
        other.commit = other._adapter_file = None
        return other

    @property
    def is_fp8(self) -> bool:
        return self.fp8_scheme is not None

    def _recognize(self, reader: ConfigReader) -> None:
        self.family = find_family(reader)
        self._read_quantization(reader)
        config = self.family.read_config(reader)
        self.config = replace(config, rope_scaling=read_rotary_scaling(reader, config))

    def _read_quantization(self, reader: ConfigReader) -> None:
        modelopt = None
        if self.has(MODELOPT_FILE):
            modelopt = ConfigReader(self.read_json(MODELOPT_FILE), MODELOPT_FILE)
        self.fp8_scheme = read_fp8_scheme(reader, modelopt)

    def _find_block_length(self, reader: ConfigReader) -> int | None:
        key = self.family.block_length_key
        if key and key in reader:
            length = reader.count(key)
            if length > MAX_BLOCK_LENGTH:
                raise reader.error(key, f"must be at most {MAX_BLOCK_LENGTH}, not {length}")
            return length
        if pattern := self.family.block_length_in_name:
            # A link such as "current" may lead to a folder whose name tells.
            for name in (self.name, _name_of(self.folder.resolve())):
                if match := re.search(pattern, name.rpartition("/")[2], re.IGNORECASE):
                    return int(match[1])
        return None

    def has(self, name: str) -> bool:
        return (self.folder / name).is_file()

    def read_text(self, name: str) -> str:
        return files.read_text(self.folder / name)

    def read_json(self, name: str) -> dict[str, Any]:
        """The file's object, which is empty if there is no such file."""
        return files.read_json(self.folder / name) if self.has(name) else {}

    def weight_files(self) -> list[Path]:
        """The safetensors files, downloaded if need be.

        Others in the folder are no part of the checkpoint.
        """
        self.fetch([SINGLE_FILE])
        if self.has(SINGLE_FILE) and not self.uses_index():
            if self.has(INDEX):
                log.warning(
                    "%s has both %s and an index. As in transformers, that file is loaded and the "
                    "index is ignored; remove whichever is out of date",
                    self.name,
                    SINGLE_FILE,
                )
            return [self.folder / SINGLE_FILE]

        names = sorted(set(self.weight_map().values())) if self.has(INDEX) else [SINGLE_FILE]
        self.fetch(names)
        for name in names:
            if not self.has(name):
                self._explain_missing(name)
                raise StartupError(
                    f"the weights file {self.folder / name} is missing (only safetensors are read)"
                )
        return [self.folder / name for name in names]

    def uses_index(self) -> bool:
        """Saving a model as one file leaves an earlier index behind, so that file comes first.

        The exception is an index that lists the file, and adds tensors to it from others.
        """
        if not self.has(SINGLE_FILE):
            return self.has(INDEX)
        try:
            weight_map = self.weight_map()
            in_single_file = set(safe_open(self.folder / SINGLE_FILE, framework="numpy").keys())
        except (StartupError, SafetensorError, OSError):
            return False  # Loading the single file then works, or tells what is wrong with it.
        if SINGLE_FILE not in weight_map.values():
            return False
        elsewhere = {name for name, file in weight_map.items() if file != SINGLE_FILE}
        replaces_other_files = bool(elsewhere) and elsewhere <= in_single_file
        return not replaces_other_files

    def weight_map(self) -> dict[str, str]:
        """The file in which the index places each tensor."""
        weight_map = self.read_json(INDEX).get("weight_map")
        if not isinstance(weight_map, dict):
            raise StartupError(f"{self.folder / INDEX} has no weight_map")
        return {name: str(file) for name, file in weight_map.items()}

    def fetch(self, names: list[str]) -> None:
        """Downloads those of the files that a model on the hub has."""
        if self.commit:
            hub.download(self.name, self.commit, names, show_progress=True)

    def _explain_missing(self, name: str) -> None:
        """Raises if there is more to say than that the file is missing."""
        if self._adapter_file and not self.has(INDEX):
            raise StartupError(
                f"{self.name} holds an adapter ({self._adapter_file}) but no {name}, "
                f"and an adapter is not applied: {MERGE_ADVICE}"
            )
        if self.commit:
            hub.refuse_if_offline(f"{self.name} ({name})")


def _name_of(folder: Path) -> str:
    """A folder in the hub's cache is named after a commit, and its model further up."""
    cached = re.search(r"models--([^/]+?)--([^/]+)/snapshots/[^/]+$", folder.resolve().as_posix())
    if cached:
        return f"{cached[1]}/{cached[2]}"
    # A link's own name counts.
    return folder.name if folder.name not in ("", "..") else folder.resolve().name
