"""A cold load on the CPU, against a plain sequential read of the same files.

The checkpoint has the widths of LLaDA2.0-mini and fewer layers. It is written to a temporary
folder, which TMPDIR chooses and which must be on the volume to be measured. Linux only.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import save_file

from benchmarks.tables import table
from demask_shard.engine.model_setup import load_model
from demask_shard.engine.options import EngineOptions
from demask_shard.models.loading.checkpoint import INDEX, Checkpoint

SHAPE = Path(__file__).parent / "shapes" / "llada2-mini" / "config.json"
TENSORS_PER_FILE = 512
READ_BYTES = 8 << 20


def write_checkpoint(folder: Path, layers: int) -> list[Path]:
    config = json.loads(SHAPE.read_text())
    # The vocabulary shrinks with the layers, so that small expert tensors remain the bulk.
    vocab_size = config["vocab_size"] * layers // config["num_hidden_layers"]
    config |= {"num_hidden_layers": layers, "vocab_size": vocab_size}
    (folder / "config.json").write_text(json.dumps(config))
    checkpoint = Checkpoint(str(folder))
    shapes = checkpoint.family.layout(checkpoint.config, ()).shapes()

    names = sorted(shapes)
    weight_map: dict[str, str] = {}
    for first in range(0, len(names), TENSORS_PER_FILE):
        file_name = f"model-{first:05}.safetensors"
        tensors = {
            name: torch.rand(shapes[name]).bfloat16()
            for name in names[first : first + TENSORS_PER_FILE]
        }
        save_file(tensors, folder / file_name)
        weight_map |= dict.fromkeys(tensors, file_name)
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    return checkpoint.weight_files()


def evict(paths: list[Path]) -> None:
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file.fileno())  # Pages that are not yet written would stay in the cache.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_through(paths: list[Path]) -> None:
    buffer = bytearray(READ_BYTES)
    for path in paths:
        with path.open("rb") as file:
            while file.readinto(buffer):
                pass


def compare(folder: Path, paths: list[Path], repeats: int) -> str:
    options = EngineOptions(device="cpu", dtype="bfloat16")
    tasks: dict[str, Callable[[], object]] = {
        "Sequential read": lambda: read_through(paths),
        "Load": lambda: load_model(Checkpoint(str(folder)), 0, options),
    }
    gib = sum(path.stat().st_size for path in paths) / 2**30
    speeds: dict[str, list[float]] = {name: [] for name in tasks}
    for _ in range(repeats):
        for name, task in tasks.items():
            evict(paths)
            started = time.perf_counter()
            result = task()
            speeds[name].append(gib / (time.perf_counter() - started))
            del result  # Freeing the model is no part of loading it.
    rows = [
        {
            f"{gib:.1f} GiB, cold": name,
            "Median, GiB/s": f"{statistics.median(measured):.2f}",
            "Range": f"{min(measured):.2f} to {max(measured):.2f}",
        }
        for name, measured in speeds.items()
    ]
    return table(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=3, help="All but the first take 1.5 GiB.")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="demask-loading-") as scratch:
        folder = Path(scratch)
        print(compare(folder, write_checkpoint(folder, arguments.layers), arguments.repeats))


if __name__ == "__main__":
    main()
