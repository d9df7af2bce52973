"""Compiles the kernels that a benchmark shape's layers launch, for a card that need not be here.

Its arguments are a checkpoint folder, the weights' format and a compute capability such as 90. It
prints each kernel's name and shared memory in bytes as JSON. Nothing is run, and the weights stay
empty.
"""

import json
import sys
from array import array
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from demask_shard.kernels.tempering import Tempering
from demask_shard.kernels.weights import Weight, WeightFormat
from demask_shard.models.gemma import Gemma
from demask_shard.models.layers.backend import Backend
from demask_shard.models.loading.checkpoint import Checkpoint
from demask_shard.models.transformer import Transformer
from demask_shard.running.packing import pack
from demask_shard.running.staging import to_device
from demask_shard.step.pages import PAGE_SIZE, PageTable, pages_for
from demask_shard.step.segments import Segment, StepInputs, Visibility
from tests.kernels.test_compiling import SHARED_BYTES

folder, format, capability = sys.argv[1], WeightFormat[sys.argv[2]], int(sys.argv[3])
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


def empty_product(x, matrix, out_dtype=dtype):
    """It stands for cuBLAS."""
    return torch.empty(len(x), matrix.shape[1], dtype=out_dtype)


triton.JITFunction.run = compile_only
tiles.H100 = tiles.H100._replace(
    shared_bytes=SHARED_BYTES[capability],
    has_tma=capability >= 90,
    runs_persistent_kernels=capability == 90,
)
torch.mm = empty_product
kernels = Kernels.from_module(cuda)
device = torch.device("cpu")
checkpoint = Checkpoint(folder)
config = checkpoint.config
kind = Gemma if config.gemma else Transformer
dense_format = format if format is WeightFormat.FP8_ROWS else WeightFormat.PLAIN
backend = Backend(
    device=device, dtype=dtype, kernels=kernels, expert_format=format, dense_format=dense_format
)
model = kind(config, checkpoint.family.describe_layers(config), None, backend)
if format is WeightFormat.PACKED:
    for matrix in model.small_step_matrices():
        if matrix.gains_from_packing():
            matrix.packed_copy = Weight.empty(matrix.weight.shape, format, dtype, device)

for tokens in (8, 32, 64, 256, 1024, 2048, 8192):  # Steps of other sizes take other tiles.
    pages = PageTable(array("i", range(pages_for(tokens))))
    segment = Segment(0, np.zeros(tokens, np.int32), pages, Visibility(32))
    inputs = StepInputs._make(to_device(pack([segment]), device))
    states = model.forward(inputs, model.new_cache(PAGE_SIZE * pages_for(tokens), True))
    if tokens <= 256:
        kernels.summarize_greedily(states, model.tables.head.for_rows(tokens), 0, 0)
        probabilities = torch.empty(tokens, config.vocab_size, dtype=dtype)
        kernels.expected_embeddings(probabilities, model.tables.embedding)
kernels.entropy(torch.empty(1, config.vocab_size), Tempering(*torch.empty(2, 1)))
print(json.dumps([(kernel.name, kernel.metadata.shared) for kernel in dict.fromkeys(compiled)]))
