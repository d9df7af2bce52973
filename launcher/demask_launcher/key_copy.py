"""The operator's key file, as the shards of `demask serve` see it."""

import logging
import shutil
import tempfile
from pathlib import Path

log = logging.getLogger(__name__)


class KeyFileCopy:
    """A private copy of the last key file that the router accepted.

    A shard that restarts reads this copy, so it starts even while the original is bad or gone.
    """

    def __init__(self, original: str) -> None:
        self._original = original
        self._folder = tempfile.TemporaryDirectory(prefix="demask-keys-")  # Exit removes it.
        self.path = Path(self._folder.name, "keys")

    def update(self) -> None:
        draft = self.path.with_name("draft")
        try:
            shutil.copyfile(self._original, draft)
            draft.replace(self.path)
        except OSError as error:
            log.error("cannot pass %s on to the shards: %s", self._original, error)
