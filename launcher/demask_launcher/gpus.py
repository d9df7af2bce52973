"""Gives each shard GPUs of its own."""

import os
import subprocess
import sys

from demask_common.errors import StartupError


def visible_gpus() -> list[str]:
    """The GPUs, as CUDA_VISIBLE_DEVICES names them.

    torch is asked in another process, so that this one never loads it.
    """
    probe = subprocess.run(
        [sys.executable, "-P", "-c", "import torch; print(torch.cuda.device_count())"],
        capture_output=True,
        text=True,
    )
    if probe.returncode:
        raise StartupError(f"cannot count the GPUs: {probe.stderr.strip().splitlines()[-1]}")
    count = int(probe.stdout.split()[-1])
    names = os.environ.get("CUDA_VISIBLE_DEVICES")
    if not names:
        return [str(index) for index in range(count)]
    return [name.strip() for name in names.split(",")[:count]]


def shard_environments(
    gpus: list[str], shards: int, ranks: int, first_gpu: int = 0
) -> list[dict[str, str]]:
    """One environment per shard. Without GPUs, the shards share out the cores."""
    if not gpus:
        threads = os.environ.get("OMP_NUM_THREADS") or max(
            1, (os.cpu_count() or 1) // (shards * ranks)
        )
        return [{"OMP_NUM_THREADS": str(threads)}] * shards
    if first_gpu + shards * ranks > len(gpus):
        raise StartupError(
            f"{shards} shard(s) of {ranks} rank(s) from GPU {first_gpu} on "
            f"need {first_gpu + shards * ranks} GPUs, but there are {len(gpus)}"
        )
    starts = range(first_gpu, first_gpu + shards * ranks, ranks)
    return [{"CUDA_VISIBLE_DEVICES": ",".join(gpus[start : start + ranks])} for start in starts]
