"""What demask itself reads of the weights that SGLang loads."""

import json

from demask_common.errors import StartupError
from demask_shard.models.loading.layout import MoeLayout
from demask_shard.models.loading.quantization import MODELOPT_FILE
from demask_shard.models.loading.read_ahead import read_chunks
from demask_shard.models.loading.sources import SafetensorsSource, digest_as_stored, stored_copies
from demask_shard.sglang_engine.folder import SglangCheckpoint

CONFIG_FILES = ("config.json", MODELOPT_FILE)


class SglangWeights:
    """Refuses at once what SGLang would load wrongly. Like the native engine, it unties a head."""

    def __init__(self, checkpoint: SglangCheckpoint) -> None:
        self._checkpoint = checkpoint
        _refuse_second_copies(checkpoint)
        self._source = SafetensorsSource(checkpoint) if checkpoint.native else None
        if self._source:
            _check_published_layout(self._source)

    def digest(self) -> str:
        """Reads every weight.

        Wherever the native engine could serve the checkpoint, this is that engine's digest, so
        that streams can move between the two.
        """
        if self._source:
            return read_chunks(self._source.chunks())
        # Nothing tells which keys matter to SGLang, so all of them count.
        configs = [self._checkpoint.read_json(name) for name in CONFIG_FILES]
        tensors = digest_as_stored(self._checkpoint)
        return json.dumps([configs, tensors], sort_keys=True)


def _refuse_second_copies(checkpoint: SglangCheckpoint) -> None:
    """SGLang would keep whichever copy it read last."""
    for name, copies in stored_copies(checkpoint).items():
        if len(copies) > 1:
            files = " and ".join(saved.file.path.name for saved in copies)
            raise StartupError(f"--engine sglang needs each tensor once, but {files} hold {name}")


def _check_published_layout(source: SafetensorsSource) -> None:
    if source.renames_tensors:
        raise StartupError(
            "--engine sglang needs the published tensor names, without a prefix such as "
            "'_orig_mod.' or 'module.', and with a tied head saved as the embedding"
        )
    mlp = source.layout.layers[-1].mlp
    if isinstance(mlp, MoeLayout) and len(mlp.experts[0].gate.full_shape) == 3:
        raise StartupError(
            "--engine sglang needs the published layout, not one with merged experts"
        )
