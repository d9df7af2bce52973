"""Programmatic dependent launch (PDL).

From Hopper on, a kernel may start while the previous one still runs.

That hides the time of a launch. Such a kernel is launched with `launch_pdl=USE_PDL`. It calls
`await_inputs` in every program that has work, and in at least one program, because the next kernel
relies on this one ending after the previous one.
"""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

_IS_COMPILED = torch.cuda.is_available() and not triton.knobs.runtime.interpret
USE_PDL = _IS_COMPILED and torch.cuda.get_device_capability() >= (9, 0)
_USE_PDL = tl.constexpr(USE_PDL)


@triton.jit
def await_inputs() -> None:
    """Waits until the previous kernel has ended.

    Before this call, a program may write nothing, and may read only what older kernels wrote. The
    next kernel is let in after the wait, so that no more than two kernels overlap.
    """
    if _USE_PDL:
        gdc_wait()
        gdc_launch_dependents()


# The assembly must have a result, so it returns a zero.
PREFETCH = tl.constexpr("""{
    .reg .pred wanted;
    setp.ne.b32 wanted, $3, 0;
    @wanted cp.async.bulk.prefetch.L2.global [$1], $2;
    mov.b32 $0, 0;
}""")


@triton.jit
def prefetch(starts: tl.tensor, size: tl.constexpr, wanted: tl.tensor) -> None:
    """Fetches `size` bytes from each wanted start into the L2 cache, in the background.

    Before `await_inputs`, this uses the time in which the previous kernel leaves the memory idle.
    The starts and the size must be multiples of 16 bytes.
    """
    if _USE_PDL:
        operands = [starts, tl.full(starts.shape, size, tl.int32), wanted.to(tl.int32)]
        tl.inline_asm_elementwise(PREFETCH, "=r,l,r,r", operands, tl.int32, is_pure=False, pack=1)
