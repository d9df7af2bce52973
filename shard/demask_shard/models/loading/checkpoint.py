"""A checkpoint's files, from a folder or the Hugging Face hub.

Code inside a checkpoint is never fetched or run.
"""

import json
import re
from pathlib import Path
from typing import Any

from demask_common.errors import StartupError
from demask_common.text import decode_text
from demask_shard.models.families import find_family
from demask_shard.models.loading.config_reader import ConfigReader

DEMO_MODEL = Path(__file__).parents[2] / "demo_model"
INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
SMALL_FILES = [
    "config.json", "generation_config.json", "hf_quant_config.json", INDEX, "tokenizer.json",
    "tokenizer_config.json", "tokenizer.model", "special_tokens_map.json", "added_tokens.json",
    "vocab.json", "merges.txt", "chat_template.jinja",
]  # fmt: skip


class Checkpoint:
    """A recognised model.

    Only small files are read at first, so an unsupported one is refused before any download.
    """

    def __init__(self, model: str | None) -> None:
        self._hub_id = None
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
        elif re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model):
            self.name = model
            self._hub_id = model
            self.folder = _download(model, SMALL_FILES)
        else:
            raise StartupError(
                f"there is no folder {model}, and it is not a hub id of the form owner/name"
            )

        if not self.has("config.json"):
            raise StartupError(f"{model} has no config.json")
        self._recognize(ConfigReader(self.read_json("config.json")))

    def _recognize(self, reader: ConfigReader) -> None:
        self.family = find_family(reader)
        reader.refuse("quantization_config")
        reader.refuse_rotary_scaling()
        if self.has("hf_quant_config.json"):
            raise StartupError(
                f"{self.name} is quantized (hf_quant_config.json), which is not supported"
            )
        self.config = self.family.read_config(reader)

    def has(self, name: str) -> bool:
        return (self.folder / name).is_file()

    def read_text(self, name: str) -> str:
        try:
            return decode_text((self.folder / name).read_bytes())
        except (OSError, UnicodeError) as error:
            raise StartupError(f"cannot read {self.folder / name}: {error}") from None

    def read_json(self, name: str) -> dict[str, Any]:
        """The file's object, which is empty if there is no such file."""
        try:
            values = json.loads(self.read_text(name)) if self.has(name) else {}
        except ValueError as error:
            raise StartupError(f"{self.folder / name} is not valid JSON: {error}") from None
        if not isinstance(values, dict):
            raise StartupError(f"{self.folder / name} must hold a JSON object")
        return values

    def weight_files(self) -> list[Path]:
        """The safetensors files, downloaded if need be.

        Others in the folder are no part of the checkpoint.
        """
        names = [SINGLE_FILE]
        if self.has(INDEX):
            weight_map = self.read_json(INDEX).get("weight_map")
            if not isinstance(weight_map, dict):
                raise StartupError(f"{self.folder / INDEX} has no weight_map")
            names = sorted({str(name) for name in weight_map.values()})
        if self._hub_id:
            # The folder is named after its commit.
            _download(self._hub_id, names, revision=self.folder.name)
        for name in names:
            if not self.has(name):
                raise StartupError(
                    f"the weights file {self.folder / name} is missing (only safetensors are read)"
                )
        return [self.folder / name for name in names]


def _name_of(folder: Path) -> str:
    """A folder in the hub's cache is named after a commit, and its model further up."""
    cached = re.search(r"models--([^/]+?)--([^/]+)/snapshots/[^/]+$", folder.resolve().as_posix())
    if cached:
        return f"{cached[1]}/{cached[2]}"
    # A link's own name counts.
    return folder.name if folder.name not in ("", "..") else folder.resolve().name


def _download(hub_id: str, names: list[str], revision: str | None = None) -> Path:
    from huggingface_hub import snapshot_download  # slow to import, and most starts do not need it

    try:
        return Path(snapshot_download(hub_id, revision=revision, allow_patterns=names))
    except Exception as error:
        # The hub's client raises its own errors, its HTTP library's and OSError.
        cause = " ".join(str(error).split()) or type(error).__name__
        raise StartupError(
            f"there is no folder {hub_id}, and fetching it from the hub failed: {cause}"
        ) from None
