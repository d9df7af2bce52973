"""A program has three *warpgroups* of four warps: two compute, and one loads."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

# These are registers per thread. The three warpgroups share a multiprocessor's 65,536. A launch
# gives all of them the mean, and then the one that loads hands some over.
COMPUTING_REGISTERS = gl.constexpr(224)
LOADING_REGISTERS = gl.constexpr(56)
MEAN_REGISTERS = (2 * COMPUTING_REGISTERS.value + LOADING_REGISTERS.value) // 3


@gluon.constexpr_function
def warpgroup_layout(columns: int, depth: int) -> gl.NVMMADistributedLayout:
    """How the tensor cores spread a [64, columns] result over a warpgroup: 16 rows to each warp."""
    return gl.NVMMADistributedLayout(
        version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, columns, depth]
    )
