"""The files that a shard must not leave behind: its scratch folder and its partial downloads."""

import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress

from demask_shard.models.loading.hub import is_hub_id, remove_partial_files

# This waits in the background for a line. If the input ends without one, it runs its arguments.
JANITOR = 'exec 3<&0; { read -r line <&3 || exec "$@"; } &'


class Leftovers:
    """The front removes them as it exits. If it is killed, a shell that waits for that does."""

    def __init__(self, model: str | None, needs_folder: bool) -> None:
        self.folder = tempfile.mkdtemp(prefix="demask-") if needs_folder else ""
        self._hub_id = model if model and is_hub_id(model) else ""
        self._janitor = None
        if self.folder or self._hub_id:
            command = [sys.executable, "-P", "-m", __name__, self.folder, self._hub_id]
            shell = subprocess.Popen(
                ["/bin/sh", "-c", JANITOR, "demask-janitor", *command],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # It must survive the end of the front's process group.
            )
            shell.wait()
            self._janitor = shell.stdin

    def remove(self) -> None:
        _remove(self.folder, self._hub_id)
        if self._janitor:
            with suppress(BrokenPipeError), self._janitor:
                self._janitor.write(b"\n")


def _remove(folder: str, hub_id: str) -> None:
    if hub_id:
        remove_partial_files(hub_id)
    if folder:
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _remove(*sys.argv[1:])
