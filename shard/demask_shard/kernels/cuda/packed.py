"""Unpacks weights in registers. `packing` defines the terms."""

import triton
import triton.language as tl

from demask_shard.kernels import packing

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
GAIN = tl.constexpr(packing.GAIN)
RUN = tl.constexpr(packing.RUN)
group_size = triton.constexpr_function(packing.group_size)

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
def load_packed(
    rows: tl.tensor, start: tl.tensor, INPUTS: tl.constexpr, INPUT_TILE: tl.constexpr
) -> tl.tensor:
    """Unpacks [rows, INPUT_TILE] weights from input `start` on. The tile must divide a group."""
    group: tl.constexpr = group_size(INPUTS)
    word_at = rows + locate_words(start, 0, INPUTS) + tl.arange(0, INPUT_TILE // 4)[None, :]
    first = tl.load(word_at)
    second = tl.load(word_at + group // 4)
    third = tl.load(word_at + group // 2)
    return unpack_words(first, second, third)


@triton.jit
def locate_words(start: tl.tensor, quarter: tl.constexpr, INPUTS: tl.constexpr) -> tl.tensor:
    """Where in a row that quarter's words begin, for the inputs from `start` on."""
    group: tl.constexpr = group_size(INPUTS)
    first_word = (start // group * 3 + quarter) * (group // 4) + start % group // 4
    return tl.multiple_of(first_word, RUN)


@triton.jit
def unpack_words(first: tl.tensor, second: tl.tensor, third: tl.tensor) -> tl.tensor:
    """The [rows, 4n] weights that three quarters' [rows, n] words hold."""
    rows: tl.constexpr = first.shape[0]
    words: tl.constexpr = first.shape[1]
    even = tl.join(_own_weights(first), _own_weights(third))
    odd = tl.join(_own_weights(second), _fourth_weights(first, second, third))
    # These steps only rename registers. The axes are rows, runs, places in a run, and quarters.
    quarters = tl.join(even, odd).reshape(rows, words // RUN, RUN, 4)
    return quarters.permute(0, 1, 3, 2).reshape(rows, 4 * words)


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
