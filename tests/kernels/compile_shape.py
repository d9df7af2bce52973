"""Compiles the kernels that a benchmark shape's layers launch, for a card that need not be here.

Its arguments are a checkpoint folder, the experts' format and a compute capability such as 90. It
prints each kernel's name and shared memory in bytes as JSON. Nothing is run, and the weights stay
empty.
"""

import json
import sys
from array import array
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from demask_shard.kernels.weights import WeightFormat
from demask_shard.models.gemma import Gemma
from demask_shard.models.layers.backend import Backend
from demask_shard.models.loading.checkpoint import Checkpoint
from demask_shard.models.transformer import Transformer
from demask_shard.running.packing import pack
from demask_shard.running.staging import to_device
from demask_shard.step.pages import PageTable
from demask_shard.step.segments import Segment, StepInputs, Visibility
from tests.kernels.test_compiling import SHARED_BYTES

folder, expert_format, capability = sys.argv[1], WeightFormat[sys.argv[2]], int(sys.argv[3])
dtype = torch.bfloat16
triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
)
# The kernels ask for the card when they are imported.
with mock.patch.multiple(
    torch.cuda, is_available=lambda: True, get_device_capability=lambda: divmod(capability, 10)
):
    from demask_shard.kernels import Kernels, cuda
    from demask_shard.kernels.cuda import tiles


launch = triton.JITFunction.run
compiled = []


def compile_only(kernel, *arguments, **options):
    compiled.append(launch(kernel, *arguments, **options | {"warmup": True}))


def empty_product(x, weight, dtype=dtype):
    """Dense products are cuBLAS's."""
    return torch.empty(len(x), len(weight.values), dtype=dtype)


triton.JITFunction.run = compile_only
tiles.H100 = tiles.H100._replace(shared_bytes=SHARED_BYTES[capability])
kernels = replace(
    Kernels.from_module(cuda),
    linear=empty_product,
    linear_float32=lambda x, weight: empty_product(x, weight, torch.float32),
)
device = torch.device("cpu")
checkpoint = Checkpoint(folder)
config = checkpoint.config
kind = Gemma if config.gemma else Transformer
backend = Backend(device=device, dtype=dtype, kernels=kernels, expert_format=expert_format)
model = kind(config, checkpoint.family.describe_layers(config), None, backend)
segment = Segment(0, np.zeros(256, np.int32), PageTable(array("i", range(8))), Visibility(32))
model.forward(StepInputs._make(to_device(pack([segment]), device)), model.new_cache(256, True))
for layer in model.expert_layers[:1]:  # Other sizes of step take other tiles.
    for tokens in (32, 1024, 2048, 8192):
        x = torch.empty(tokens, config.hidden_size, dtype=dtype)
        batch = SimpleNamespace(slots=torch.empty(tokens, dtype=torch.int32))
        layer(x, batch, model.expert_load[0])
cuda.entropy(torch.empty(1, config.vocab_size))
print(json.dumps([(kernel.name, kernel.metadata.shared) for kernel in dict.fromkeys(compiled)]))
