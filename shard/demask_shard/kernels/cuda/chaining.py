"""From Hopper on, a kernel may start while the one before it is still running, which hides the time of a launch.

Such a kernel is launched with `launch_pdl=CHAINED`, and calls `await_inputs` in every program that has work, and in
one at least: the next kernel relies on this one ending after the last.
"""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

_COMPILED = torch.cuda.is_available() and not triton.knobs.runtime.interpret
CHAINED = _COMPILED and torch.cuda.get_device_capability() >= (9, 0)
_CHAINED = tl.constexpr(CHAINED)


@triton.jit
def await_inputs() -> None:
    """Waits for the last kernel's end. Until then a program may write nothing, and read only what older ones wrote.

    The next kernel is let in only after the wait, so that no more than two overlap.
    """
    if _CHAINED:
        gdc_wait()
        gdc_launch_dependents()
