"""The grouped expert product.

A program's warps have three jobs. One warp loads weights, two gather the tokens' activations, and
two warpgroups multiply. A task has 256 rows of weights, in four *strips*, and each warpgroup takes
two. In a gated product, those two are the gate and the up projection of the same outputs.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from demask_shard.kernels.cuda.dependent_launch import USE_PDL, await_inputs
from demask_shard.kernels.cuda.hopper.ring import (
    Ring,
    await_empty,
    await_filled,
    copy_async,
    copy_box_async,
    fill_when_copied,
    make_ring,
    release,
)
from demask_shard.kernels.cuda.hopper.task_queue import (
    Queue,
    Task,
    await_next_task,
    claim_counter,
    claim_next_task,
    first_task,
    make_queue,
)
from demask_shard.kernels.cuda.hopper.warps import (
    COMPUTING_REGISTERS,
    LOADING_REGISTERS,
    MEAN_REGISTERS,
    warpgroup_layout,
)
from demask_shard.kernels.cuda.packed import locate_words, unpack_words
from demask_shard.kernels.cuda.pointwise import activate
from demask_shard.kernels.cuda.tiles import PersistentTile, device_info
from demask_shard.kernels.experts import Routing
from demask_shard.kernels.weights import Weight, WeightFormat

STRIP_ROWS = gl.constexpr(64)
STRIPS = gl.constexpr(4)  # in a task
GATHERING_WARPS = gl.constexpr(2)
# The two rings leave about 19 KiB of shared memory for the queue and for transposing results.
WEIGHT_RING_BYTES = 144 << 10
X_RING_BYTES = 64 << 10
MOST_X_STAGES = 4


@dataclass(frozen=True)
class Sizes:
    """All that is fixed when the kernel is compiled."""

    experts: int
    padded_experts: int
    inputs: int
    outputs: int
    choices: int
    gated: bool
    gelu: bool
    packed: bool
    token_tile: int
    input_tile: int  # channels per round
    weight_stages: int
    x_stages: int

    @property
    def output_tile(self) -> int:
        rows: int = STRIPS.value * STRIP_ROWS.value
        return rows // 2 if self.gated else rows

    @property
    def output_tiles(self) -> int:
        return math.ceil(self.outputs / self.output_tile)

    @property
    def parts(self) -> int:
        """A strip's buffers in one round. A packed strip has one for each stored quarter."""
        return 3 if self.packed else 1


class Operands(NamedTuple):
    """What the warpgroups that multiply read and write."""

    weight_ring: Ring
    x_ring: Ring
    scales: gl.tensor
    x_scales: gl.tensor
    output: gl.tensor


def multiply_persistently(
    x: Tensor, x_scales: Tensor | None, matrices: Weight, routing: Routing, output: Tensor,
    gated: bool, activation: str, tile: PersistentTile,
) -> None:  # fmt: skip
    experts, _, inputs = matrices.shape
    tokens, choices = routing.weights.shape
    is_packed = matrices.format is WeightFormat.PACKED
    input_tile = math.gcd(tile.inputs, inputs) if is_packed else tile.inputs
    itemsize = matrices.values.itemsize
    row_bytes = input_tile * 3 // 2 if is_packed else input_tile * itemsize
    sizes = Sizes(
        experts=experts,
        padded_experts=triton.next_power_of_2(experts),
        inputs=inputs,
        outputs=output.shape[1],
        choices=choices,
        gated=gated,
        gelu=activation == "gelu",
        packed=is_packed,
        token_tile=tile.tokens,
        input_tile=input_tile,
        weight_stages=WEIGHT_RING_BYTES // (STRIPS.value * STRIP_ROWS.value * row_bytes),
        x_stages=min(MOST_X_STAGES, X_RING_BYTES // (tile.tokens * input_tile * x.itemsize)),
    )
    part_bytes = row_bytes // sizes.parts
    weights = TensorDescriptor.from_tensor(
        matrices.values.flatten(0, 1),
        [STRIP_ROWS.value, part_bytes // itemsize],
        gl.NVMMASharedLayout(
            swizzle_byte_width=min(128, part_bytes), element_bitwidth=8 * itemsize
        ),
    )
    _persistent_expert_product[(device_info(x.device).multiprocessors,)](
        x, x_scales, weights, matrices.scales, routing.pairs, routing.counts, output,
        claim_counter(x.device), tokens, sizes,
        num_warps=4, maxnreg=MEAN_REGISTERS, launch_pdl=USE_PDL,
    )  # fmt: skip


@gluon.jit(do_not_specialize=["tokens"])
def _persistent_expert_product(
    x: gl.tensor, x_scales: gl.tensor, weights: tma.tensor_descriptor, scales: gl.tensor,
    pairs: gl.tensor, counts: gl.tensor, output: gl.tensor, counter: gl.tensor, tokens: int,
    SIZES: gl.constexpr,
) -> None:  # fmt: skip
    weight_buffers = gl.allocate_shared_memory(
        weights.dtype,
        [SIZES.weight_stages * STRIPS * SIZES.parts, STRIP_ROWS, weights.block_shape[1]],
        weights.layout,
    )
    x_type: gl.constexpr = x.dtype.element_ty
    x_buffers = gl.allocate_shared_memory(
        x_type,
        [SIZES.x_stages, SIZES.token_tile, SIZES.input_tile],
        gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=x_type.primitive_bitwidth),
    )
    weight_ring = make_ring(weight_buffers, SIZES.weight_stages, WRITERS=1, READERS=2)
    x_ring = make_ring(x_buffers, SIZES.x_stages, WRITERS=32 * GATHERING_WARPS, READERS=2)
    operands = Operands(weight_ring, x_ring, scales, x_scales, output)

    # The down product follows the gated one, so its routing was ready all along, and only the warps
    # that read its inputs must wait.
    if SIZES.gated:
        await_inputs()
    queue = make_queue(pairs, counts, tokens, counter, LISTENERS=3, SIZES=SIZES)
    gl.warp_specialize(
        [
            (_multiply, (queue, operands, gl.to_tensor(0), SIZES)),
            (_multiply, (queue, operands, gl.to_tensor(1), SIZES)),
            (_gather_x, (queue, x, x_ring, SIZES)),
            (_load_weights, (queue, weights, weight_ring, SIZES)),
        ],
        # The first function runs on the launch's `num_warps`. These lists are for the rest.
        worker_num_warps=[4, GATHERING_WARPS, 1],
        worker_num_regs=[COMPUTING_REGISTERS, LOADING_REGISTERS, LOADING_REGISTERS],
    )


@gluon.jit
def _locate_strip(task: Task, strip: gl.tensor, SIZES: gl.constexpr) -> gl.tuple:
    """A strip's first output, and its first row among all experts' weights.

    Strips 0 and 1 belong to the first warpgroup. The last task's strips may reach past the outputs,
    and their results are dropped.
    """
    first_output = task.output_tile * SIZES.output_tile
    if SIZES.gated:
        first_output += strip // 2 * STRIP_ROWS
        first_row = (2 * task.expert + strip % 2) * SIZES.outputs + first_output
    else:
        first_output += strip * STRIP_ROWS
        first_row = task.expert * SIZES.outputs + first_output
    return first_output, first_row


@gluon.jit
def _load_weights(
    queue: Queue, weights: tma.tensor_descriptor, ring: Ring, SIZES: gl.constexpr
) -> None:
    turn = 0
    task = first_task(queue, SIZES)
    while task.pairs_left > 0:
        for start in range(0, SIZES.inputs, SIZES.input_tile):
            stage = await_empty(ring, turn)
            filled = ring.filled.index(stage)
            mbarrier.expect(filled, STRIPS * SIZES.parts * weights.block_type.nbytes)
            for strip in gl.static_range(STRIPS):
                _, row = _locate_strip(task, strip, SIZES)
                for part in gl.static_range(gl.constexpr(SIZES.parts)):
                    column = locate_words(start, part, SIZES.inputs) if SIZES.packed else start
                    buffer = ring.buffers.index((stage * STRIPS + strip) * SIZES.parts + part)
                    copy_box_async(weights, [row, column], filled, buffer)
            turn += 1
        task = claim_next_task(queue, task, SIZES)


@gluon.jit
def _gather_x(queue: Queue, x: gl.tensor, ring: Ring, SIZES: gl.constexpr) -> None:
    # Eight threads copy 128 bytes of a token.
    per_thread: gl.constexpr = 128 // ring.buffers.dtype.primitive_bitwidth
    layout: gl.constexpr = gl.BlockedLayout([1, per_thread], [4, 8], [GATHERING_WARPS, 1], [1, 0])
    place = gl.arange(0, SIZES.token_tile, gl.SliceLayout(1, layout))
    channel = gl.arange(0, SIZES.input_tile, gl.SliceLayout(0, layout))[None, :]

    turn = 0
    task = first_task(queue, SIZES)
    await_inputs()
    while task.pairs_left > 0:
        real = place < task.pairs_left
        pair = gl.load(task.pairs + place, real, 0)
        x_row = pair // SIZES.choices if SIZES.gated else pair
        rows = x + x_row.to(gl.int64)[:, None] * SIZES.inputs
        for start in range(0, SIZES.inputs, SIZES.input_tile):
            stage = await_empty(ring, turn)
            wanted = real[:, None]
            if SIZES.inputs % SIZES.input_tile:
                wanted &= start + channel < SIZES.inputs
            copy_async(ring.buffers.index(stage), rows + start + channel, wanted)
            fill_when_copied(ring, stage)
            turn += 1
        task = await_next_task(queue, task, SIZES)


@gluon.jit
def _multiply(queue: Queue, operands: Operands, warpgroup: gl.tensor, SIZES: gl.constexpr) -> None:
    strip = 2 * warpgroup
    task = first_task(queue, SIZES)
    while task.pairs_left > 0:
        # Experts' loads differ widely, and an empty column costs as much arithmetic as a full one.
        if SIZES.token_tile >= 64 and task.pairs_left <= SIZES.token_tile // 4:
            _multiply_task(operands, task, strip, SIZES.token_tile // 4, SIZES)
        elif SIZES.token_tile >= 32 and task.pairs_left <= SIZES.token_tile // 2:
            _multiply_task(operands, task, strip, SIZES.token_tile // 2, SIZES)
        else:
            _multiply_task(operands, task, strip, SIZES.token_tile, SIZES)
        task = await_next_task(queue, task, SIZES)


@gluon.jit
def _multiply_task(
    operands: Operands, task: Task, strip: gl.tensor, TOKENS: gl.constexpr, SIZES: gl.constexpr
) -> None:
    """Computes and stores strips `strip` and `strip + 1`."""
    weight_ring, x_ring = operands.weight_ring, operands.x_ring
    # One instruction of the tensor cores takes 32 bytes of each row.
    depth: gl.constexpr = 256 // x_ring.buffers.dtype.primitive_bitwidth
    layout: gl.constexpr = warpgroup_layout(TOKENS, depth)
    first = gl.zeros([STRIP_ROWS, TOKENS], gl.float32, layout)
    second = gl.zeros([STRIP_ROWS, TOKENS], gl.float32, layout)
    # Loading the scales before the loop hides their latency.
    first_scales = _load_scales(operands, task, strip, layout, SIZES)
    second_scales = _load_scales(operands, task, strip + 1, layout, SIZES)
    if operands.x_scales is not None:
        x_scales = _load_x_scales(operands, task, TOKENS, layout, SIZES)

    rounds: gl.constexpr = (SIZES.inputs + SIZES.input_tile - 1) // SIZES.input_tile
    for turn in range(task.index * rounds, (task.index + 1) * rounds):
        weight_stage = await_filled(weight_ring, turn)
        weights = _read_strip(weight_ring, weight_stage, strip, layout, SIZES)
        x_stage = await_filled(x_ring, turn)
        hopper.fence_async_shared()
        x = x_ring.buffers.index(x_stage).slice(0, TOKENS).permute((1, 0))
        first = hopper.warpgroup_mma(weights, x, first, is_async=True)
        # The second strip is unpacked while the tensor cores multiply the first.
        more_weights = _read_strip(weight_ring, weight_stage, strip + 1, layout, SIZES)
        second = hopper.warpgroup_mma(more_weights, x, second, is_async=True)
        # Naming the weights here keeps their registers untouched until the products end.
        first, second, weights, more_weights = hopper.warpgroup_mma_wait(
            deps=[first, second, weights, more_weights]
        )
        release(weight_ring, weight_stage)
        release(x_ring, x_stage)

    first *= first_scales
    second *= second_scales
    if operands.x_scales is not None:
        first *= x_scales
        second *= x_scales
    if SIZES.gated:
        _store_strip(operands, task, strip, activate(first, SIZES.gelu) * second, SIZES)
    else:
        _store_strip(operands, task, strip, first, SIZES)
        _store_strip(operands, task, strip + 1, second, SIZES)


@gluon.jit
def _load_scales(
    operands: Operands, task: Task, strip: gl.tensor, layout: gl.constexpr, SIZES: gl.constexpr
) -> gl.tensor:
    if operands.scales is None:
        return 1.0
    else:
        first_output, first_row = _locate_strip(task, strip, SIZES)
        row = gl.arange(0, STRIP_ROWS, gl.SliceLayout(1, layout))
        scales = gl.load(operands.scales + first_row + row, first_output + row < SIZES.outputs, 0.0)
        return scales[:, None]


@gluon.jit
def _load_x_scales(
    operands: Operands, task: Task, TOKENS: gl.constexpr, layout: gl.constexpr, SIZES: gl.constexpr
) -> gl.tensor:
    await_inputs()  # The rounding kernel, which runs just before this one, writes these scales.
    place = gl.arange(0, TOKENS, gl.SliceLayout(0, layout))
    pair = gl.load(task.pairs + place, place < task.pairs_left, 0)
    x_row = pair // SIZES.choices if SIZES.gated else pair
    return gl.load(operands.x_scales + x_row)[None, :]


@gluon.jit
def _read_strip(
    ring: Ring, stage: gl.tensor, strip: gl.tensor, layout: gl.constexpr, SIZES: gl.constexpr
) -> gl.tensor:
    """Packed weights come in registers. The tensor cores read others from their buffer."""
    index = (stage * STRIPS + strip) * SIZES.parts
    if SIZES.packed:
        operand_layout: gl.constexpr = gl.DotOperandLayout(0, layout, k_width=2)
        weights = unpack_words(
            ring.buffers.index(index).load(operand_layout),
            ring.buffers.index(index + 1).load(operand_layout),
            ring.buffers.index(index + 2).load(operand_layout),
        )
        return gl.convert_layout(weights, operand_layout, assert_trivial=True)
    else:
        return ring.buffers.index(index)


@gluon.jit
def _store_strip(
    operands: Operands, task: Task, strip: gl.tensor, product: gl.tensor, SIZES: gl.constexpr
) -> None:
    # Eight threads store a token's 64 outputs.
    layout: gl.constexpr = gl.BlockedLayout([8, 1], [8, 4], [1, 4], [0, 1])
    first_output, _ = _locate_strip(task, strip, SIZES)
    column = (first_output + gl.arange(0, STRIP_ROWS, gl.SliceLayout(1, layout)))[:, None]
    place = gl.arange(0, product.shape[1], gl.SliceLayout(0, layout))[None, :]
    real = place < task.pairs_left
    pair = gl.load(task.pairs + place, real, 0).to(gl.int64)
    results = gl.convert_layout(product.to(operands.output.dtype.element_ty), layout)
    at = operands.output + pair * SIZES.outputs + column
    gl.store(at, results, real & (column < SIZES.outputs), eviction_policy="evict_last")
