"""Models of real widths on random weights."""

import gc
import json

import pytest
import torch

from tests.support.checkpoints import ROOT

SHAPES = ROOT / "benchmarks" / "shapes"
MASK_IDS = {"llada2-mini": 156895, "llada-moe": 156895, "llada-8b": 126336}


def shortened(name, parent, layers, **changes):
    """A folder with the config of a benchmark's shape, cut to a few layers."""
    config = json.loads((SHAPES / name / "config.json").read_text())
    if "text_config" in config:
        kinds = config["text_config"]["layer_types"][-layers:]
        config["text_config"] |= {"num_hidden_layers": layers, "layer_types": kinds}
    else:
        config["n_layers" if "n_layers" in config else "num_hidden_layers"] = layers
    if "moe_layer_freq" in config:
        config["moe_layer_freq"] = [1] * layers
    (parent / "config.json").write_text(json.dumps(config | changes))
    return parent


def require_free_memory(gibibytes):
    gc.collect()
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < gibibytes << 30:
        pytest.skip(f"needs {gibibytes} GiB of free GPU memory")
