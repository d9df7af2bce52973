"""Triton's compiler needs no GPU, and it is stricter than its interpreter."""

import json
import os
import subprocess
import sys

import pytest

from tests.gpu.shapes import shortened
from tests.support.checkpoints import ROOT

# By compute capability: the A100, L40S, H100, B200 and RTX 5090.
SHARED_BYTES = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10, 100: 227 << 10, 120: 99 << 10}


@pytest.mark.long
@pytest.mark.parametrize("capability", SHARED_BYTES)
@pytest.mark.parametrize(
    ("shape", "format", "own_kernel"),
    [
        ("diffusiongemma", "PLAIN", "_row_entropy"),
        ("diffusiongemma", "FP8_ROWS", "_norm_after_feed_forwards"),
        ("sdar-4b", "PACKED", "_reduce_stored_slice"),
        ("llada2-mini", "PACKED", "_reduce_stored_slice"),
        ("llada2.2-mini", "FP8_ROWS", "_choose_pool"),
    ],
)
def test_the_layers_compile_within_shared_memory(shape, format, capability, own_kernel, tmp_path):
    if format == "FP8_ROWS" and capability < 89:
        pytest.skip("this card has no FP8")
    folder = shortened(shape, tmp_path, layers=2)
    command = [sys.executable, "-m", "tests.kernels.compile_shape", folder, format]
    command.append(str(capability))
    environment = os.environ | {
        "TRITON_INTERPRET": "0",
        "TRITON_CACHE_DIR": str(tmp_path / "cache"),
    }
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    kernels = json.loads(result.stdout)
    expected = {"_attend", "_dense_product", own_kernel}
    if capability == 90 and shape != "diffusiongemma":
        expected.add("_attend_persistently")
    if shape != "sdar-4b":  # It has no experts.
        is_persistent = capability == 90 and format != "PLAIN"
        if is_persistent:
            expected.add("_persistent_expert_product")
        if not (is_persistent and format == "PACKED"):
            expected.add("_expert_product")
    assert expected <= {name for name, _ in kernels}
    assert [name for name, shared in kernels if shared > SHARED_BYTES[capability]] == []
