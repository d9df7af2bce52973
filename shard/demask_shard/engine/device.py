"""Finding and opening GPUs. A GPU that is there but does not work is an error, never a CPU run.

`python -m demask_shard.engine.device` prints the count or the error as JSON, for a process that
must not load torch.
"""

import json
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from demask_common.errors import StartupError


def count_gpus() -> int:
    """Returns 0 only if the machine has none, they are hidden, or this torch is for CPUs alone."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return 0
    # When CUDA cannot start, torch only warns and says that it is not available.
    with warnings.catch_warnings(record=True, action="always") as cuda_warnings:
        is_available = torch.cuda.is_available()
    with warnings.catch_warnings(action="ignore"):
        count = torch.cuda.device_count()  # This asks NVML, which works with an old driver too.
        if not is_available and (count or cuda_warnings):
            with _explaining_cuda_failure():
                torch.cuda.init()  # This raises the error that was only a warning.
    return count


def count_gpus_for(device_option: str) -> int:
    """How many GPUs --device lets a shard use. With none, it runs on the CPU."""
    gpus = 0 if device_option == "cpu" else count_gpus()
    if device_option == "cuda" and not gpus:
        raise StartupError("--device cuda: PyTorch sees no CUDA device", flags=["--device"])
    return gpus


def open_gpu(index: int) -> torch.device:
    """Makes it the current device."""
    device = torch.device("cuda", index)
    with _explaining_cuda_failure():
        torch.cuda.set_device(device)
    return device


@contextmanager
def _explaining_cuda_failure() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, AssertionError, torch.cuda.DeferredCudaCallError) as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")  # The rest is about debugging.
        raise StartupError(
            f"PyTorch {torch.__version__}, built for CUDA {torch.version.cuda}, cannot use the "
            f"GPU: {cause}. Check that nvidia-smi shows a free GPU and that CUDA version or a "
            "later one. If not, update the NVIDIA driver, or install a PyTorch built for this "
            "driver and card. To run without the GPU, pass --device cpu",
            flags=["--device"],
        ) from None


if __name__ == "__main__":
    try:
        print(json.dumps({"count": count_gpus()}))
    except StartupError as failure:
        print(json.dumps({"error": str(failure)}))
