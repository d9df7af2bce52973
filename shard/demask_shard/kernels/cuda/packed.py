"""Products with packed weights, which are unpacked in registers. `packing` defines the terms."""

import triton
import triton.language as tl

from demask_shard.kernels import packing

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
GAIN = tl.constexpr(packing.GAIN)

# Each piece of PTX takes two words in a register. It ends by multiplying both weights by GAIN,
# which is 0x7E80 in bfloat16. Adding minus zero changes nothing, and `mul` would need Hopper.
OWN_WEIGHTS = tl.constexpr("""{
    .reg .b32 bits, gain, zero;
    and.b32 bits, $1, 0x87FF87FF;
    mov.b32 gain, 0x7E807E80;
    mov.b32 zero, 0x80008000;
    fma.rn.bf16x2 $0, bits, gain, zero;
}""")
# With the table 0xEA, `lop3` computes (a & b) | c.
FOURTH_WEIGHTS = tl.constexpr("""{
    .reg .b32 bits, part, gain, zero;
    shr.b32 part, $1, 4;
    and.b32 bits, part, 0x07800780;
    shr.b32 part, $2, 8;
    lop3.b32 bits, part, 0x00780078, bits, 0xEA;
    shr.b32 part, $3, 11;
    lop3.b32 bits, part, 0x00070007, bits, 0xEA;
    shl.b32 part, $3, 1;
    lop3.b32 bits, part, 0x80008000, bits, 0xEA;
    mov.b32 gain, 0x7E807E80;
    mov.b32 zero, 0x80008000;
    fma.rn.bf16x2 $0, bits, gain, zero;
}""")


@triton.jit
def load_quarters(x_at: tl.tensor, real: tl.tensor) -> tl.tuple:
    """One group of activations. `x_at` points at the first quarter, [size / 4, tokens]."""
    quarter: tl.constexpr = x_at.shape[0]
    return (
        tl.load(x_at, real, 0.0),
        tl.load(x_at + quarter, real, 0.0),
        tl.load(x_at + 2 * quarter, real, 0.0),
        tl.load(x_at + 3 * quarter, real, 0.0),
    )


@triton.jit
def accumulate_group(word_at: tl.tensor, x: tl.tuple, total: tl.tensor) -> tl.tensor:
    """Adds one group's terms, in the order of the inputs, as a product of plain weights does."""
    quarter: tl.constexpr = word_at.shape[1]
    first = tl.load(word_at)
    second = tl.load(word_at + quarter)
    third = tl.load(word_at + 2 * quarter)
    first_weights = _own_weights(first)
    second_weights = _own_weights(second)
    third_weights = _own_weights(third)
    fourth_weights = _fourth_weights(first, second, third)
    total = tl.dot(first_weights, x[0], total)
    total = tl.dot(second_weights, x[1], total)
    total = tl.dot(third_weights, x[2], total)
    return tl.dot(fourth_weights, x[3], total)


@triton.jit
def _own_weights(words: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        return _as_float32(words.to(tl.int32) & 0x87FF)
    else:
        return tl.inline_asm_elementwise(OWN_WEIGHTS, "=r,r", [words], tl.bfloat16, True, 2)


@triton.jit
def _fourth_weights(first: tl.tensor, second: tl.tensor, third: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        bits = (first >> 4) & 0x0780 | (second >> 8) & 0x0078 | (third >> 11) & 0x0007
        return _as_float32(bits.to(tl.int32) | (third.to(tl.int32) << 1) & 0x8000)
    else:
        words = [first, second, third]
        return tl.inline_asm_elementwise(FOURTH_WEIGHTS, "=r,r,r,r", words, tl.bfloat16, True, 2)


@triton.jit
def _as_float32(bits: tl.tensor) -> tl.tensor:
    """Triton's interpreter has neither assembly nor bfloat16."""
    return (bits << 16).to(tl.float32, bitcast=True) * GAIN
