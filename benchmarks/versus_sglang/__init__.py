"""demask through its router against SGLang alone, in one run on one GPU.

docs/performance.md gives the method.
"""
