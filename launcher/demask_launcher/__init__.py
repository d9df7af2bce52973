"""The `demask` command, and dInfer's Python interface.

Both import lazily, so that a router needs no torch.
"""

from demask_launcher.dinfer.params import SamplingParams
from demask_launcher.dinfer.serving import DiffusionLLMServing

__all__ = ["DiffusionLLMServing", "SamplingParams"]
