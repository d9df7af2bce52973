"""The inner loop of the dense and the expert products, for weights of every format.

Weights are the left operand: tensor cores want 64 rows there but take few columns, and tokens are
often few. Terms are added in the order of the inputs, whatever the tile and the format.
"""

import triton
import triton.language as tl
from torch import Tensor

from demask_shard.kernels.cuda.packed import INTERPRETED, load_packed
from demask_shard.kernels.cuda.tiles import Tile, stages_that_fit
from demask_shard.kernels.packing import GROUP_SIZES, group_size
from demask_shard.kernels.weights import Weight, WeightFormat


def fit_tile(tile: Tile, x: Tensor, weight: Weight, gated: bool) -> Tile:
    """Keeps a tile's inputs within a packed group, and its stages within the shared memory."""
    weight_rows = 2 * tile.outputs if gated else tile.outputs
    if weight.format is not WeightFormat.PACKED:
        stage_bytes = (
            weight_rows * weight.values.itemsize + tile.tokens * x.itemsize
        ) * tile.inputs
        return tile._replace(stages=stages_that_fit(tile.stages, stage_bytes, x.device))

    packed_group = group_size(weight.shape[-1])
    assert packed_group
    inputs = min(max(tile.inputs, min(GROUP_SIZES)), packed_group)
    word_bytes = weight_rows * inputs * 3 // 2
    x_bytes = tile.tokens * inputs * x.itemsize
    # The last stage holds its words in registers, so it needs shared memory for x alone.
    earlier_stages = stages_that_fit(tile.stages - 1, word_bytes + x_bytes, x.device, x_bytes)
    return tile._replace(inputs=inputs, stages=min(tile.stages, earlier_stages + 1))


@triton.jit
def multiply_tile(
    weights: tl.tensor, scales: tl.tensor, weight_row: tl.tensor,
    x: tl.tensor, x_scales: tl.tensor, x_row: tl.tensor, real: tl.tensor, x_stride: tl.constexpr,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, GATED: tl.constexpr, INPUT_TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The float32 [outputs, tokens] products of some rows of the weights with the real rows of x.

    If it is gated, the second result has the products with the rows that lie OUTPUTS further on.
    """
    rows = row_starts(weights, weight_row[:, None], INPUTS)
    channel = tl.arange(0, INPUT_TILE)
    x_at = x + x_row[None, :] * x_stride + channel[:, None]
    product = tl.zeros([weight_row.shape[0], x_row.shape[0]], tl.float32)
    up = tl.zeros_like(product)
    if scales is not None:  # Loading them before the loop hides their latency.
        row_scales = tl.load(scales + weight_row)[:, None]
        if GATED:
            up_scales = tl.load(scales + weight_row + OUTPUTS)[:, None]
    for start in range(0, INPUTS, INPUT_TILE):
        inside = channel < (INPUT_TILE if INPUTS % INPUT_TILE == 0 else INPUTS - start)
        activations = tl.load(x_at + start, inside[:, None] & real[None, :], 0.0)
        product = _accumulate(rows, start, inside, activations, product, INPUTS)
        if GATED:
            up_rows = row_starts(rows, OUTPUTS, INPUTS)
            up = _accumulate(up_rows, start, inside, activations, up, INPUTS)

    if scales is not None:
        product *= row_scales
        if GATED:
            up *= up_scales
    if x_scales is not None:
        x_scale = tl.load(x_scales + x_row, real, 0.0)[None, :]
        product *= x_scale
        up *= x_scale
    return product, up


@triton.jit
def row_starts(weights: tl.tensor, row: tl.tensor, INPUTS: tl.constexpr) -> tl.tensor:
    is_packed: tl.constexpr = weights.dtype.element_ty == tl.int16
    row_length: tl.constexpr = INPUTS // 4 * 3 if is_packed else INPUTS
    return weights + row * row_length


@triton.jit
def _accumulate(
    rows: tl.tensor, start: tl.tensor, inside: tl.tensor, x: tl.tensor, total: tl.tensor,
    INPUTS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    input_tile: tl.constexpr = x.shape[0]
    if rows.dtype.element_ty == tl.int16:
        weights = load_packed(rows, start, INPUTS, input_tile)
    else:
        weights = tl.load(rows + start + tl.arange(0, input_tile)[None, :], inside[None, :], 0.0)
    if weights.dtype != x.dtype:  # FP8 weights meet float32 activations.
        weights = weights.to(tl.float16).to(x.dtype)
    total = tl.dot(weights, x, total, input_precision="ieee")
    if rows.dtype.element_ty == tl.int16 and not INTERPRETED:
        total = _await_dot(total)
    return total


@triton.jit
def _await_dot(total: tl.tensor) -> tl.tensor:
    """Reads a dot's result, so that the dot must end within its round of the loop.

    Otherwise Triton 3.6 lets the next round unpack into registers that Hopper's tensor cores are
    still reading, and now and then a result is wrong (triton-lang/triton#9433).
    """
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [total], tl.float32, True, 1)
