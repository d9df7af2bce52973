"""Persistent, warp-specialized kernels for the H100 and H200, written in Gluon.

Gluon is Triton's lower-level language. It lets a program give its warps different jobs: some load,
while others multiply. One program stays on each multiprocessor and takes one task after
another. Its loaders run ahead, into the next task too, so the memory stays busy while it computes.

Each kernel has a portable counterpart in the folder above, which gives the same bits.
"""
