"""Times an update from a trainer's tensors, a sleep and a waking, at LLaDA2.0-mini's shape.

It needs a GPU of 48 GB or more, and 40 GB of free host memory.
"""

import secrets
import subprocess
import time
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from benchmarks.cases import SETTINGS, SHAPE
from demask import Admin, Client
from demask_launcher.child import serving
from demask_shard.models.loading.checkpoint import Checkpoint


@cache
def random_tensor(shape: tuple[int, ...]) -> Tensor:
    """Tensors of one shape share their values, which changes no byte count on their way."""
    return (0.02 * torch.randn(shape) + (len(shape) == 1)).bfloat16()


def gpu_gigabytes() -> float:
    """What is in use on the first GPU, by any process."""
    query = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return int(subprocess.check_output(query)) * 2**20 / 1e9


def report(name: str, action: Callable[[], object]) -> None:
    began = time.monotonic()
    action()
    seconds = time.monotonic() - began
    print(f"{name}: {seconds:.1f} s, and then {gpu_gigabytes():.2f} GB on the GPU", flush=True)


def main() -> None:
    checkpoint = Checkpoint(str(SHAPE))
    shapes = checkpoint.family.layout(checkpoint.config, ()).shapes()
    tensors = {name: random_tensor(shape) for name, shape in shapes.items()}
    key = secrets.token_hex()
    flags = {"model": SHAPE, "load_format": "random", "device": "cuda"}
    with (
        serving({"DEMASK_ADMIN_KEY": key}, **flags) as address,
        Client(address) as client,
        Admin(address, api_key=key) as admin,
    ):

        def answer() -> tuple[list[float], str]:
            reply = client.generate(list(range(256)), max_tokens=64, logprobs=True, **SETTINGS)
            return reply.logprobs, reply.weights_version

        def update() -> None:
            result = admin.update_weights(tensors, version="new")
            print(
                f"{sum(each.nbytes for each in tensors.values()) / 1e9:.1f} GB took "
                f"{result.transfer_seconds:.1f} s to transfer, {result.check_seconds:.1f} s to "
                f"check and {result.install_seconds:.1f} s to install"
            )

        first = answer()
        report("update", update)
        updated = answer()
        print(f"The update changed the answer: {updated[0] != first[0]}")
        report("sleep", admin.sleep)
        report("wake", admin.wake)
        print(f"After waking, the answer has the same bits: {answer() == updated}")


if __name__ == "__main__":
    main()
