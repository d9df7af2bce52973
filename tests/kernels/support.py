"""What the tests of the Triton kernels share.

The kernels are compiled on a GPU, and interpreted elsewhere.
"""

import numpy as np
import pytest
import torch

from demask_shard.kernels import reference
from demask_shard.kernels.cuda.tiles import device_info
from demask_shard.kernels.weights import Weight, WeightFormat
from demask_shard.running.packing import pack
from demask_shard.step.segments import NO_BLEND, Pass
from tests.support.engines import on_device, segment

gpu = pytest.mark.gpu
persistent = pytest.mark.skipif(
    not (torch.cuda.is_available() and device_info(torch.device("cuda")).runs_persistent_kernels),
    reason="needs an H100 or H200",
)
PAGES = 16


def assert_close(actual, expected):
    assert actual.dtype == expected.dtype
    error = (actual.double() - expected.double()).norm() / expected.double().norm()
    assert error < (1e-5 if actual.dtype == torch.float32 else 1e-2)


def assert_same_bits(actual, expected):
    """Under the interpreter, the values need only be close.

    It multiplies with NumPy, whose sums depend on a row's place.
    """
    assert_close(actual, expected)
    assert not actual.is_cuda or torch.equal(actual, expected)


def mixed_inputs():
    """A prefill, a commit with the next block, a causal draft, a window and a block off the grid.

    Padding follows them.
    """
    blend, smoothing = np.full(40, NO_BLEND, np.float32), np.zeros(21, np.float32)
    blend[3:6] = 0.25, 1.0, 0.0
    smoothing[2] = 0.3
    inputs = pack(
        [
            segment(0, [0] * 40, [7, 2], block_length=8, blend=blend),
            segment(96, [0] * 64, [5, 0, 11, 3, 9], block_length=32),
            segment(29, [0] * 5, [14, 1], kind=Pass.ADAPTED),
            segment(10, [0] * 21, [4, 13, 6], block_length=70, smoothing=smoothing),
            segment(75, [0] * 14, [10, 12, 15], block_length=7, origin=82, lookback=20),
        ]
    )
    padding = {
        name: np.pad(getattr(inputs, name), (0, 3)) for name in ("token_ids", "blend", "smoothing")
    }
    return on_device(inputs._replace(segments=np.pad(inputs.segments, ((0, 2), (0, 0))), **padding))


def mixed_batch():
    return reference.place_tokens(mixed_inputs())


def held_as(format, matrices):
    """Packed weights are bfloat16 to begin with."""
    weight = Weight.empty(matrices.shape, format, matrices.dtype, matrices.device)
    for expert, matrix in enumerate(matrices):
        weight.select(expert).write(matrix)
    return weight


def skip_packed_float32(format, dtype):
    if format is WeightFormat.PACKED and dtype == torch.float32 and torch.cuda.is_available():
        pytest.skip("only the interpreter multiplies packed weights in float32")
