"""Gives each shard GPUs of its own."""

import json
import os
import subprocess
import sys

from demask_common.cores import usable_cores
from demask_common.errors import StartupError
from demask_common.tether import Tethered


def visible_gpus() -> list[str]:
    """The GPUs, as CUDA_VISIBLE_DEVICES names them.

    torch is asked in another process, so that this one never loads it. Raises StartupError if
    there is a GPU that CUDA cannot use.
    """
    count = _count_gpus()
    names = os.environ.get("CUDA_VISIBLE_DEVICES")
    if not names:
        return [str(index) for index in range(count)]
    return [name.strip() for name in names.split(",")[:count]]


def _count_gpus() -> int:
    command = [sys.executable, "-P", "-m", "demask_shard.engine.device"]
    probe = Tethered(command, os.environ, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    try:
        output, errors = probe.process.communicate()
    finally:
        probe.kill()
    if status := probe.process.wait():
        cause = errors.strip().rpartition("\n")[2] or f"PyTorch ended with status {status}"
        raise StartupError(f"cannot count the GPUs: {cause}")
    answer = json.loads(output.splitlines()[-1])
    if "error" in answer:
        raise StartupError(answer["error"], flags=["--device"])
    return int(answer["count"])


def shard_environments(
    gpus: list[str], shards: int, ranks: int, first_gpu: int = 0
) -> list[dict[str, str]]:
    """One environment per shard. Without GPUs, the shards share out the cores."""
    if not gpus:
        cores_per_rank = max(1, usable_cores() // (shards * ranks))
        threads = os.environ.get("OMP_NUM_THREADS") or cores_per_rank
        return [{"OMP_NUM_THREADS": str(threads)}] * shards
    if first_gpu + shards * ranks > len(gpus):
        raise StartupError(
            f"{shards} shard(s) of {ranks} rank(s) from GPU {first_gpu} on "
            f"need {first_gpu + shards * ranks} GPUs, but there are {len(gpus)}"
        )
    starts = range(first_gpu, first_gpu + shards * ranks, ranks)
    return [{"CUDA_VISIBLE_DEVICES": ",".join(gpus[start : start + ranks])} for start in starts]
