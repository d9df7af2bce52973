"""Runs this package under the Python that has SGLang.

SGLang's pins rarely suit another environment.
"""

import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.versus_sglang.figures import Timing
from benchmarks.versus_sglang.peer.plan import Plan

ROOT = Path(__file__).parents[3]
# These go on its path, so it needs demask's dependencies but not demask itself.
SOURCES = [ROOT, ROOT / "client", ROOT / "common", ROOT / "shard"]
PACKAGES = ["sglang", "sglang-kernel", "flashinfer-python", "torch", "triton", "transformers"]
PRINT_VERSIONS = """
import sys
from importlib.metadata import PackageNotFoundError, version
try:
    print(*map(version, sys.argv[1:]))
except PackageNotFoundError as error:
    sys.exit(f"{error.name} is not installed for {sys.executable}")
"""


class Environment:
    def __init__(self, python: str | None, path: str | None) -> None:
        self._python = python or sys.executable
        folders = [path, *SOURCES, os.environ.get("PYTHONPATH")]
        self._variables = os.environ | {
            "PYTHONPATH": os.pathsep.join(str(folder) for folder in folders if folder)
        }

    def versions(self) -> dict[str, str]:
        printed = self._run("-c", PRINT_VERSIONS, *PACKAGES, stdout=subprocess.PIPE)
        return dict(zip(PACKAGES, printed.split(), strict=True))

    def measure(self, plan: Plan) -> list[Timing]:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            (folder / "plan").write_bytes(pickle.dumps(plan))
            self._run("-m", "benchmarks.versus_sglang.peer", name)
            timings: list[Timing] = pickle.loads((folder / "timings").read_bytes())
        return timings

    def _run(self, *arguments: str, stdout: int | None = None) -> str:
        try:
            done = subprocess.run(
                [self._python, *arguments],
                env=self._variables,
                stdout=stdout,
                text=True,
                check=True,
            )
        except OSError as error:
            raise SystemExit(f"cannot run --sglang-python: {error}") from None
        except subprocess.CalledProcessError as error:
            raise SystemExit(
                f"SGLang's Python ended with status {error.returncode}; "
                "see --sglang-python and --sglang-path"
            ) from None
        return done.stdout
