"""The released versions of demask and today's, and how to run the code of each."""

import io
import json
import os
import re
import subprocess
import sys
import tarfile
from dataclasses import dataclass
from pathlib import Path

from tests.support.servers import Server

# Today's code must work with each of these commits. A new release is one more entry.
RELEASES = ["fcdf6b4"]

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
SOURCE_FOLDERS = ["client", "common", "launcher", "router", "shard"]

# Each process writes such lines to standard error. See startup/sitecustomize.py.
IMPORT_LINE = re.compile(r"process (\d+) imports demask\w* from (.+)")


class MissingReleaseError(Exception):
    pass


@dataclass(frozen=True)
class Version:
    """A source tree. All versions share the interpreter and its installed libraries."""

    name: str
    root: Path

    @property
    def source_folders(self):
        return [self.root / folder for folder in SOURCE_FOLDERS]

    @property
    def environment(self):
        """PYTHONPATH comes before the installed demask, and child processes inherit it."""
        folders = [HERE / "startup", *self.source_folders]
        return {"PYTHONPATH": os.pathsep.join(map(str, folders))}

    def start(self, command, **flags):
        """Starts a router or a shard, and does not wait until it is ready."""
        return Server(command, self.environment, **flags)

    def run_python(self, *arguments):
        """Runs Python to its end, and checks that it used this version's code."""
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("DEMASK_")}
        result = subprocess.run(
            [sys.executable, "-P", *map(str, arguments)],
            env=inherited | self.environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=120,
        )
        self.check_imports(result.stderr)
        return result

    def run_demask(self, *arguments):
        return self.run_python("-m", "demask_launcher", *arguments)

    def run_script(self, name, *arguments):
        """Runs a file of scripts/, and returns the JSON that it prints."""
        result = self.run_python(HERE / "scripts" / name, *arguments)
        assert result.returncode == 0, f"{name} failed under {self.name}:\n{result.stderr}"
        return json.loads(result.stdout)

    def check_imports(self, log):
        """Fails unless demask came from this version alone. Returns the importers' process ids."""
        imports = IMPORT_LINE.findall(log)
        assert imports, f"a process of {self.name} reported no import of demask:\n{log}"
        for _, origin in imports:
            is_ours = any(Path(origin).is_relative_to(folder) for folder in self.source_folders)
            assert is_ours, f"a process of {self.name} imported {origin}"
        return {int(process_id) for process_id, _ in imports}

    def check_server(self, server):
        """Waits until it is ready, and checks that it and its ranks run this version's code."""
        assert server.address
        process_ids = {server.process.pid, *(child.pid for child in server.descendants())}
        assert process_ids <= self.check_imports(server.log)


TODAY = Version("today", ROOT)


def export_release(commit, folder):
    """Writes the commit's files into the folder, and returns them as a Version."""
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True)
    if archive.returncode != 0:
        raise MissingReleaseError(
            f"cannot read the released commit {commit} ({archive.stderr.decode().strip()}). "
            "These tests need the git history. In a shallow clone, run `git fetch --unshallow`."
        )
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extraction_filter = getattr(tarfile, "data_filter", None)  # 3.11.4 added filters.
        files.extractall(folder)
    return Version(commit, folder)
